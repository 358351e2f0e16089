import pytest
from fake_cuda import fake_cuda

from coal_d2 import CoalError
from coal_d2.training.config.validation import validate_device
from coal_d2.workflows.train.request import TrainingRequest
from coal_d2.workflows.train.yaml_run import setup_run


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("INPUT.CROP.ENABLED", True),
        ("INPUT.FORMAT", "RGB"),
        ("TEST.AUG.ENABLED", True),
        ("DATALOADER.SAMPLER_TRAIN", "RepeatFactorTrainingSampler"),
        ("MODEL.META_ARCHITECTURE", "RetinaNet"),
        ("MODEL.RESNETS.DEPTH", 101),
        ("MODEL.FPN.OUT_CHANNELS", 64),
        ("MODEL.RPN.POSITIVE_FRACTION", 0.1),
        ("MODEL.ROI_BOX_HEAD.POOLER_TYPE", "ROIPool"),
        ("MODEL.ROI_HEADS.NUM_CLASSES", 5),
        ("SOLVER.STEPS", (5,)),
        ("SOLVER.NESTEROV", True),
        ("SOLVER.OPTIMIZER", "AdamV"),
        ("SOLVER.BASE_LR_END", 0.1),
        ("SOLVER.IMS_PER_BATCH", 0),
        ("MODEL.DEVICE", "mps"),
    ],
)
def test_unsupported_or_unused_override_is_rejected_by_name(key, value, belt_data):
    with pytest.raises(CoalError, match=key):
        setup_run(TrainingRequest("mfccm_mask_rcnn_rt", [key, value], belt_data))


def test_unused_key_in_a_file_is_a_warning(belt_data, tmp_path, caplog):
    (tmp_path / "custom.yaml").write_text("_BASE_: mfccm_mask_rcnn_rt.yaml\nMODEL: {RESNETS: {DEPTH: 101}}")
    setup_run(TrainingRequest(tmp_path / "custom.yaml", data=belt_data))
    assert [record.getMessage().split()[1] for record in caplog.records] == ["MODEL.RESNETS.DEPTH"]


def test_freezing_random_layers_is_rejected(belt_data):
    overrides = ["MODEL.WEIGHTS", "", "MODEL.BACKBONE.FREEZE_AT", 2]
    with pytest.raises(CoalError, match=r"FREEZE_AT.*initial weights"):
        setup_run(TrainingRequest("mfccm_mask_rcnn_rt", overrides, belt_data))


@pytest.mark.parametrize(("device", "message"), [("mps", "not supported"), ("gpu", "use cpu"), ("cuda:1", "1 GPUs")])
def test_unavailable_device_is_rejected(device, message):
    with fake_cuda(), pytest.raises(CoalError, match=message):
        validate_device(device)


def test_device_index_is_rejected_with_several_processes(monkeypatch):
    monkeypatch.setattr("detectron2.utils.comm.get_world_size", lambda: 2)
    with fake_cuda(), pytest.raises(CoalError, match="every process on one GPU"):
        validate_device("cuda:0")
