"""The config keys that this project adds to Detectron2's. docs/config.md describes each key."""

from detectron2.config import CfgNode

from coal_d2.modeling.postprocess_config import add_postprocess_config

# `merge_from_file` and `merge_from_list` skip these keys with a warning, so stored configs still load.
_REMOVED_KEYS = ("SOLVER.STRANDS", "SOLVER.STRANDS.COUNT", "SOLVER.STRANDS.STEPS", "SOLVER.STRANDS.TIME_SHARE")


def add_coal_config(cfg: CfgNode) -> None:
    """Add this project's keys to a Detectron2 config, without changing any of Detectron2's defaults."""
    _add_model_config(cfg.MODEL)
    _add_input_config(cfg.INPUT)
    _add_solver_config(cfg.SOLVER)
    add_postprocess_config(cfg)

    cfg.DATALOADER.CACHE_GB = 2.0
    cfg.DATALOADER.EMPTY_SHARE = 1.0
    cfg.DATALOADER.BALANCE = 0.0
    cfg.TEST.VALIDATIONS = 5
    # The keys that are left at `auto`. `train_net.py` fills them from the data; other tools use their values.
    cfg.FALLBACKS = []
    # The format version of a run's config.yaml, and 0 in any other config.
    cfg.RUN_FORMAT = 0

    for key in _REMOVED_KEYS:
        if not cfg.key_is_deprecated(key):
            cfg.register_deprecated_key(key)


def _add_model_config(model: CfgNode) -> None:
    model.PRETRAINED = ""

    model.MFCCM = CfgNode()
    model.MFCCM.BLOCK = "MFCCMBlock"
    model.MFCCM.WIDTHS = [96, 192, 384, 768]
    model.MFCCM.DEPTHS = [2, 2, 4, 2]
    model.MFCCM.BRANCHES = 3
    model.MFCCM.STEM_KERNEL = 8
    model.MFCCM.CONTRAST_STEM = False
    model.MFCCM.NORM = "BN"

    model.HRFPN = CfgNode()
    model.HRFPN.OUT_CHANNELS = 256
    model.HRFPN.OUT_FEATURES = ["p2", "p3", "p4", "p5", "p6"]
    model.HRFPN.SRP_FEATURES = ["p2", "p3", "p4", "p5"]
    model.HRFPN.SRP_KERNEL = 1
    model.HRFPN.NORM = "BN"

    model.RPN.POSITIVES_PER_LUMP = 6
    model.RPN.SCORE_THRESH_TEST = 0.1

    model.ROI_MASK_HEAD.IN_FEATURES = []
    model.ROI_MASK_HEAD.ROIS_PER_IMAGE = 32

    model.SMALL_MASK_HEAD = CfgNode()
    model.SMALL_MASK_HEAD.ENABLED = False
    model.SMALL_MASK_HEAD.BOX_SIZE = 48
    model.SMALL_MASK_HEAD.POOLER_RESOLUTION = 8

    model.CLASSIFIER = CfgNode()
    model.CLASSIFIER.ENABLED = False
    model.CLASSIFIER.AUTO = False
    model.CLASSIFIER.SHRINKAGE = 0.5

    # The surface head, which segments empty belt, fines and coarse material.
    model.GROUND = CfgNode()
    model.GROUND.ENABLED = False
    model.GROUND.LOSS_WEIGHT = 0.5

    model.DIRUNET = CfgNode()
    model.DIRUNET.WIDTHS = [16, 32, 64, 128, 256, 512]
    model.DIRUNET.DILATION = 3
    model.DIRUNET.UPSAMPLE = "nearest"
    model.DIRUNET.CONTRAST_STEM = False
    model.DIRUNET.NORM = "BN"
    model.SEM_SEG_HEAD.CORE_LOSS_WEIGHT = 1.0

    model.BASELINE = CfgNode()
    model.BASELINE.BOTTOM_UP = "build_mfccm_backbone"
    model.BASELINE.ENCODER = "resnet18"
    model.BASELINE.PRETRAINED = False
    model.BASELINE.WIDTH = 64


def _add_input_config(inputs: CfgNode) -> None:
    inputs.SCALE = 0.0
    inputs.LUMP_SIZE = 52
    inputs.PATCH_SIZE = 0
    inputs.ENHANCE = False
    inputs.OUTLINE_BOXES = True
    inputs.BELT_OUTLINE = []
    inputs.OUTLINE_FRAME = []
    inputs.STOCK_RESIZE = False

    inputs.AUGMENT = CfgNode()
    inputs.AUGMENT.TURNS = True
    inputs.AUGMENT.ZOOM = 1.4
    inputs.AUGMENT.LIGHT = 0.25
    inputs.AUGMENT.COLOUR = 0.05
    inputs.AUGMENT.DUST = 0.15
    inputs.AUGMENT.BLUR = 0.15
    inputs.AUGMENT.NOISE = 0.2
    inputs.AUGMENT.COPY_PASTE = 0.5
    inputs.AUGMENT.FINES = 0.1
    inputs.AUGMENT.CAMERA = 0.0


def _add_solver_config(solver: CfgNode) -> None:
    solver.OPTIMIZER = "SGD"
    solver.MINUTES = 0.0
    solver.EPOCHS = 0
    solver.EPOCH_SIZE = 0
    solver.MAX_WARMUP_FRACTION = 1.0
    solver.EMA_DECAY = 0.0
    solver.PLATEAU_EPOCHS = 15
    solver.PLATEAU_METRIC = "score"
    solver.CHECKPOINT_MINUTES = 1.0
    solver.CLIP_GRADIENTS.TOGETHER = False

    # A separate run that fine-tunes the narrow pretrained network, before it is widened into this one.
    solver.NARROW_RUN = CfgNode()
    solver.NARROW_RUN.ENABLED = False
    solver.NARROW_RUN.MAX_ITER = 3000
    solver.NARROW_RUN.TIME_FRACTION = 0.6
