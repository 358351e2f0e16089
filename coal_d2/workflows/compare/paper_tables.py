"""The rows and columns of the papers' tables."""

from typing import NamedTuple

# Maps a table's name to its rows, and each row's title to its config.
TABLES = {
    "ablation": {
        "A: Mask R-CNN": "paper/ablation_a",
        "B: + MFCCM": "paper/ablation_b",
        "C: + HR-FPN": "paper/ablation_c",
        "D: + multiscale head": "paper/ablation_d",
    },
    "necks": {
        "FPN": "paper/ablation_b",
        "PAN": "paper/neck_pan",
        "BiFPN": "paper/neck_bifpn",
        "HR-FPN": "paper/ablation_c",
    },
    "models": {
        "U-Net": "paper/unet_mfccm_recipe",
        "DeepLabV3+": "paper/deeplabv3plus",
        "Ghost-Mask": "paper/ghost_mask",
        "VGG-Mask": "paper/vgg_mask",
        "Mask R-CNN": "paper/ablation_a",
        "MFCCM-Mask R-CNN": "paper/ablation_d",
    },
    "semantic": {
        "DIRU-Net": "paper/dirunet",
        "DIRU-Net, no preprocessing": "paper/dirunet_no_preprocessing",
        "U-Net": "paper/unet",
        "U-Net++": "paper/unetplusplus",
        "ResUNet": "paper/resunet",
        "SegNet": "paper/segnet",
        "R2U-Net": "paper/r2unet",
    },
}


class Column(NamedTuple):
    """A table column, whose value is `report[section][metric] * scale`."""

    title: str
    section: str
    metric: str
    scale: float = 1
    has_deviation: bool = True


_COST_COLUMNS = (
    Column("Params (M)", "model", "parameters", scale=1e-6, has_deviation=False),
    Column("GMAC", "model", "gmacs", has_deviation=False),
    Column("Latency (ms)", "latency", "median_ms", has_deviation=False),
)
INSTANCE_COLUMNS = (
    Column("P", "lumps", "precision"),
    Column("R", "lumps", "recall"),
    Column("F1", "lumps", "F1"),
    *(Column(metric, "segm", metric) for metric in ("AP", "AP50", "AP75", "APm", "APl", "AR50")),
    Column("Agnostic AP", "segm_agnostic", "AP"),
    *_COST_COLUMNS,
)
SEMANTIC_COLUMNS = (
    Column("ACC", "pixels", "accuracy"),
    Column("Precision", "pixels", "precision"),
    Column("Recall", "pixels", "recall"),
    Column("F1", "pixels", "F1"),
    Column("mIoU", "pixels", "mIoU"),
    Column("Agnostic AP50", "segm_agnostic", "AP50"),
    *_COST_COLUMNS,
)
