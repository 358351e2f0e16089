"""MFCCM and HR-FPN in Detectron2's own configs."""

import pytest
import torch
from detectron2 import model_zoo
from detectron2.modeling import build_model
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.events import EventStorage
from model_helpers import load_config

RETINANET = "COCO-Detection/retinanet_R_50_FPN_1x.yaml"
CASCADE = "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml"
PANOPTIC = "COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml"
# Only to make the tests fast.
SIZE_OVERRIDES = [
    *["MODEL.MFCCM.WIDTHS", [6, 12, 18, 24], "MODEL.HRFPN.OUT_CHANNELS", 32, "MODEL.FPN.OUT_CHANNELS", 32],
    *["MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 8, "MODEL.ROI_MASK_HEAD.CONV_DIM", 16],
    *["MODEL.RPN.POST_NMS_TOPK_TEST", 10, "TEST.DETECTIONS_PER_IMAGE", 4],
]


def build_zoo_model(config_name, backbone_name):
    overrides = ["MODEL.BACKBONE.NAME", backbone_name, "MODEL.ROI_MASK_HEAD.NAME", "MultiscaleMaskHead"]
    return build_model(load_config(model_zoo.get_config_file(config_name), *overrides, *SIZE_OVERRIDES))


def make_input():
    masks = torch.zeros(1, 128, 128, dtype=torch.bool)
    masks[0, 20:90, 20:90] = True
    instances = Instances((128, 128))
    instances.gt_boxes = Boxes(torch.tensor([[20.0, 20, 90, 90]]))
    instances.gt_classes = torch.tensor([0])
    instances.gt_masks = BitMasks(masks)
    return {"image": torch.rand(3, 128, 128) * 255, "instances": instances, "sem_seg": masks[0].long()}


@pytest.mark.parametrize("backbone_name", ["build_mfccm_hrfpn_backbone", "build_mfccm_fpn_backbone"])
@pytest.mark.parametrize("config_name", [RETINANET, CASCADE, PANOPTIC])
def test_model_trains_all_parameters_and_predicts(config_name, backbone_name):
    torch.manual_seed(0)
    model = build_zoo_model(config_name, backbone_name)
    with EventStorage():
        loss = sum(model([make_input(), make_input()]).values())
    loss.backward()
    assert loss.isfinite()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []
    with torch.no_grad():
        (output,) = model.eval()([make_input()])
    assert output["instances"].image_size == (128, 128)


@pytest.mark.parametrize("backbone_name", ["build_mfccm_hrfpn_backbone", "build_mfccm_fpn_backbone"])
def test_retinanet_pyramid_spans_p3_to_p7(backbone_name):
    output_shapes = build_zoo_model(RETINANET, backbone_name).backbone.output_shape()
    strides = {name: shape.stride for name, shape in output_shapes.items()}
    assert strides == {"p3": 8, "p4": 16, "p5": 32, "p6": 64, "p7": 128}
