"""Every bundled config builds a network that learns and predicts."""

import re
from contextlib import closing

import pytest
import torch
from detectron2.utils.events import EventStorage
from helpers import ALL_CONFIGS, setup_small_run

from coal_d2 import Segmenter
from coal_d2.checkpoint.model_file import TrainedModel, build_network
from coal_d2.modeling.meta_arch.torch_backend import TorchBackend
from coal_d2.training.config import load_config
from coal_d2.training.data_loader import iter_training_batches

# Millions of parameters in Table 2 of the DIRU-Net paper.
PUBLISHED_PARAMETERS = {
    "unet": 34.53,
    "unetplusplus": 9.16,
    "resunet": 13.04,
    "segnet": 29.44,
    "r2unet": 39.09,
    "dirunet": 0.77,
}


def build_model_and_batch(config_file, data):
    cfg, dataset = setup_small_run(config_file, data)
    with closing(iter_training_batches(cfg, dataset.splits["train"])) as batches:
        batch = next(batches)
    torch.manual_seed(0)
    return TrainedModel(build_network(cfg, config_file), cfg, dataset.classes), batch, dataset


def compute_loss(network, batch):
    torch.manual_seed(0)
    with EventStorage():
        return sum(network(batch).values())


def force_gangue_everywhere(network):
    """Set the output layers so that every pixel and anchor is gangue. An untrained network would find nothing."""
    for name, parameter in network.named_parameters():
        if re.search(r"(cls_score|predictor|objectness_logits|bbox_pred|anchor_deltas)\.weight$", name):
            parameter.data.zero_()
        elif name.endswith(("cls_score.bias", "sem_seg_head.predictor.bias", "classifier.linear.bias")):
            parameter.data = torch.tensor([0.0, 9, 0, 9])[: len(parameter)]
        elif name.endswith(("mask_head.predictor.bias", "objectness_logits.bias")):
            parameter.data.fill_(9)


@pytest.mark.parametrize("config_file", ALL_CONFIGS)
def test_config_learns_and_predicts(config_file, belt_data):
    model, batch, dataset = build_model_and_batch(config_file, belt_data)
    network = model.network
    initial_loss = compute_loss(network, batch)
    initial_loss.backward()
    gradients = [parameter.grad for parameter in network.backbone.parameters() if parameter.grad is not None]
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert gradients[0].any()
    # A step on the output layers alone leaves the proposals, and so the samples in the loss, unchanged.
    output_parameters = [parameter for name, parameter in network.named_parameters() if "predictor." in name]
    torch.nn.utils.clip_grad_norm_(output_parameters, 1)
    torch.optim.SGD(output_parameters, 1e-3).step()
    with torch.no_grad():
        assert compute_loss(network, batch) < initial_loss

    force_gangue_everywhere(network)
    segmenter = Segmenter(TorchBackend(network.eval()), model.spec)
    lumps = segmenter(dataset.splits["val"][0].read_image()[:96, :133], 0.1, limit=2)
    assert set(lumps.names) == {"gangue"}
    assert (lumps.boxes <= (133, 96, 133, 96)).all()
    assert lumps.areas == pytest.approx((lumps.boxes[:, 2:] - lumps.boxes[:, :2]).prod(1), rel=0.05)
    if model.spec.is_semantic:
        assert lumps.boxes.tolist() == [[0, 0, 133, 96]]


@pytest.mark.parametrize(("name", "expected"), PUBLISHED_PARAMETERS.items())
def test_semantic_network_has_the_published_size(name, expected):
    network = build_network(load_config(f"paper/{name}", ["MODEL.DEVICE", "cpu"]), name)
    assert sum(parameter.numel() for parameter in network.parameters()) / 1e6 == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("use_autocast", [False, True])
@pytest.mark.parametrize("empty_count", [1, 2])
@pytest.mark.parametrize("config_file", ["mfccm_mask_rcnn_rt", "dirunet"])
def test_batch_with_empty_images_has_finite_gradients(config_file, empty_count, use_autocast, belt_data):
    model, batch, _ = build_model_and_batch(config_file, belt_data)
    for inputs in batch[:empty_count]:
        if "instances" in inputs:
            inputs["instances"] = inputs["instances"][torch.zeros(0, dtype=torch.long)]
        else:
            inputs["sem_seg"].fill_(255)
    with torch.autocast("cpu", enabled=use_autocast):
        loss = compute_loss(model.network, batch)
    loss.backward()
    assert loss.isfinite()
    assert all(
        parameter.grad.isfinite().all() for parameter in model.network.parameters() if parameter.grad is not None
    )
