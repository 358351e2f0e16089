"""List how a config departs from the paper whose model it implements."""

from detectron2.config import CfgNode

from coal_d2.modeling.config_values import flatten_config
from coal_d2.training.config.loader import CONFIG_DIRECTORY, is_semantic, load_config

# Prefixes of the keys that are compared, by topic. Keys that only follow the data or the machine are left out.
_COMMON_TOPICS = {
    "initial weights": ("MODEL.PRETRAINED", "MODEL.WEIGHTS", "SOLVER.NARROW_RUN.ENABLED"),
    "surface head": ("MODEL.GROUND.ENABLED",),
    "input": ("INPUT.SCALE", "INPUT.PATCH_SIZE", "INPUT.ENHANCE"),
    "augmentation": ("INPUT.AUGMENT.", "INPUT.RANDOM_FLIP"),
    "optimizer": ("SOLVER.OPTIMIZER", "SOLVER.BASE_LR", "SOLVER.WEIGHT_DECAY", "SOLVER.IMS_PER_BATCH"),
    "schedule": ("SOLVER.LR_SCHEDULER_NAME", "SOLVER.MAX_ITER", "SOLVER.EPOCHS", "SOLVER.MINUTES"),
    "weight averaging": ("SOLVER.EMA_DECAY",),
}
_DETECTOR_TOPICS = {
    "backbone and neck": ("MODEL.BACKBONE.NAME", "MODEL.MFCCM.", "MODEL.HRFPN."),
    "proposals": ("MODEL.PROPOSAL_GENERATOR.NAME", "MODEL.RPN.IN_FEATURES", "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS"),
    "ROI heads": (
        "MODEL.ROI_HEADS.NAME",
        "MODEL.ROI_HEADS.IN_FEATURES",
        "MODEL.ROI_BOX_HEAD.FC_DIM",
        "MODEL.ROI_MASK_HEAD.NAME",
        "MODEL.ROI_MASK_HEAD.CONV_DIM",
        "MODEL.SMALL_MASK_HEAD.ENABLED",
    ),
    "classes from a separate classifier": ("MODEL.CLASSIFIER.ENABLED",),
    "rescoring and multiscale inference": ("MODEL.META_ARCHITECTURE",),
}
_SEMANTIC_TOPICS = {
    "network": ("MODEL.BACKBONE.NAME", "MODEL.DIRUNET."),
    "watershed marker loss": ("MODEL.SEM_SEG_HEAD.CORE_LOSS_WEIGHT",),
    "rescoring and multiscale inference": ("MODEL.TUNING.ENABLED",),
}


def describe_paper_departures(cfg: CfgNode) -> list[str]:
    """Return log lines that name each topic in which `cfg` differs from the paper's config, with both values."""
    if is_semantic(cfg):
        paper_config = "paper/dirunet.yaml"
        topics = _SEMANTIC_TOPICS | _COMMON_TOPICS
    else:
        paper_config = "paper/ablation_d.yaml"
        topics = _DETECTOR_TOPICS | _COMMON_TOPICS
    paper_values = dict(flatten_config(load_config(CONFIG_DIRECTORY / paper_config)))

    lines = []
    for topic, prefixes in topics.items():
        differences = [
            f"{key} {value!r} (paper: {paper_values[key]!r})"
            for key, value in flatten_config(cfg)
            if key.startswith(prefixes) and key in paper_values and value != paper_values[key]
        ]
        if differences:
            lines.append(f"  {topic}: {', '.join(differences)}")
    if not lines:
        return [f"This run has the paper's network and recipe ({paper_config})"]
    return [f"This run departs from the paper ({paper_config}) in:", *lines]
