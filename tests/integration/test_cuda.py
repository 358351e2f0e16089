"""Device and dtype errors, found on mocked CUDA tensors. With a GPU, the same steps also run on it."""

from contextlib import closing, nullcontext

import pytest
import torch
from detectron2.utils.events import EventStorage
from fake_cuda import fake_cuda
from helpers import ALL_CONFIGS, setup_small_run
from torch.nn import functional as F

from coal_d2.checkpoint.model_file import build_network
from coal_d2.training.data_loader import iter_training_batches
from coal_d2.training.hooks import WeightAverage
from coal_d2.training.solver import build_optimizer
from coal_d2.training.trainer import Trainer


def prepare_cuda_run(config_file, data, *overrides):
    """Return the config with CUDA and mixed precision enabled, and one batch."""
    cfg, dataset = setup_small_run(config_file, data, "DATALOADER.NUM_WORKERS", 0, *overrides)
    with closing(iter_training_batches(cfg, dataset.splits["train"])) as batches:
        batch = next(batches)
    cfg.defrost()
    cfg.merge_from_list(["MODEL.DEVICE", "cuda", "SOLVER.AMP.ENABLED", True, "SOLVER.BASE_LR", 1e-5])
    return cfg, batch


def test_mock_follows_cuda_autocast():
    with fake_cuda(), torch.autocast("cuda"):
        features = F.conv2d(torch.ones(1, 2, 4, 4).to("cuda"), torch.ones(2, 2, 1, 1, device="cuda"))
        assert features.device.type == "cuda"
        assert features.dtype == torch.float16
        assert F.max_pool2d(features, 2).dtype == torch.float16
        assert F.interpolate(features, scale_factor=2).dtype == torch.float32


def test_mock_rejects_mixed_devices():
    with fake_cuda() as gpu:
        tensor = torch.ones(1, 2, 4, 4).to("cuda")
        with pytest.raises(RuntimeError, match="same device"):
            tensor + torch.ones(4)
        with pytest.raises(RuntimeError, match="same device"):
            torch.ones(2)[torch.zeros(1, dtype=torch.long, device="cuda")]
        with pytest.raises(TypeError, match="numpy"):
            tensor.numpy()
        assert tensor.cpu().numpy().sum() == 32
        assert not gpu.sync_counts


@pytest.mark.parametrize("is_real", [False, True], ids=["mocked", "real"])
@pytest.mark.parametrize("config_file", ALL_CONFIGS)
def test_config_trains_and_predicts_under_autocast(config_file, is_real, belt_data):
    if is_real and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    cfg, batch = prepare_cuda_run(config_file, belt_data)
    with nullcontext() if is_real else fake_cuda():
        torch.manual_seed(0)
        network = build_network(cfg, config_file)
        trainer = Trainer(network, [batch], build_optimizer(cfg, network), use_amp=True)
        weight_average = WeightAverage(network, 0.9)
        trainer.register_hooks([weight_average])
        trainer.train(0, 1)
        with torch.no_grad(), torch.autocast("cuda"):
            (output,) = weight_average.average_model([{"image": batch[0]["image"]}])
        assert output["instances"].pred_masks.device.type == "cuda"
    assert 0 < trainer.storage.history("total_loss").latest() < 1000


@pytest.mark.parametrize(("config_file", "expected_count"), [("mfccm_mask_rcnn_rt", 2 + 8), ("dirunet", 0)])
def test_forward_pass_synchronization_count(config_file, expected_count, belt_data):
    """A detector synchronizes for the batch's proposal counts, for each image's NMS, and to select mask ROIs."""
    cfg, batch = prepare_cuda_run(config_file, belt_data, "SOLVER.IMS_PER_BATCH", 8)
    with fake_cuda() as gpu, EventStorage():
        network = build_network(cfg, config_file)
        gpu.sync_counts.clear()
        with torch.autocast("cuda"):
            network(batch)
    assert gpu.count_syncs("coal_d2") == expected_count, gpu.sync_counts
