"""The weights that a run starts from."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager
from torch import nn

from coal_d2.checkpoint.model_file import StoredModel, build_network
from coal_d2.checkpoint.weight_files import read_pkl, read_pth
from coal_d2.checkpoint.widening import load_widened_weights
from coal_d2.modeling.config_values import ConfigValues, build_default_config, flatten_config
from coal_d2.processing.model_spec import MODEL_FILE, PRETRAINED_DIRECTORY, PRETRAINED_MODELS
from coal_d2.structures.classes import DEFAULT_CLASS_NAME, normalize_class_name
from coal_d2.training.config.loader import format_overrides
from coal_d2.utils.errors import CoalError

logger = logging.getLogger(__name__)
StateDict = dict[str, torch.Tensor]

# The layers that have one row for each class, mapped to the number of other rows that follow those.
_CLASS_LAYERS = {r"box_predictor\.(\d+\.)?cls_score\.": 1, r"sem_seg_head\.predictor\.": 2}
# Model zoo files store these tensors, which a model computes from its config.
_COMPUTED_TENSORS = r"anchor_generator\.cell_anchors|^pixel_(mean|std)$"
# These are not listed as missing or unexpected. A frozen norm has no statistics, and the classifier is fitted anew.
_UNREPORTED_TENSORS = r"\.(num_batches_tracked|running_mean|running_var)$|^classifier\."
# The keys in which a narrow network differs from the wide network that it is loaded into.
_WIDTH_KEYS = (
    "MODEL.MFCCM.WIDTHS",
    "MODEL.MFCCM.DEPTHS",
    "MODEL.MFCCM.STEM_KERNEL",
    "MODEL.HRFPN.OUT_CHANNELS",
    "MODEL.HRFPN.SRP_FEATURES",
    "MODEL.ROI_BOX_HEAD.FC_DIM",
    "MODEL.ROI_MASK_HEAD.CONV_DIM",
)


@dataclass
class InitialWeights:
    """The contents of a weight file, which is read without running any code in it.

    Attributes:
        classes: the class names, if the file has them.
        config_values: for a file of this project, the dotted config values of its model.
        author: for a backbone whose tensors have another library's names, that library.
    """

    path: Path
    state_dict: StateDict
    classes: tuple[str, ...] | None = None
    config_values: ConfigValues = field(default_factory=dict)
    author: str | None = None

    @classmethod
    def read(cls, name: Path | str) -> "InitialWeights":
        """Read a .safetensors, .pth or .pkl file, by its path or its detectron2:// or https:// address."""
        path = _fetch_file(str(name))
        if path.suffix == ".safetensors":
            return cls._from_stored_model(path, StoredModel.read(path))
        content = read_pkl(path) if path.suffix == ".pkl" else read_pth(path)
        if stored_model := StoredModel.from_pth_state(path, content):
            return cls._from_stored_model(path, stored_model)
        state_dict = {
            key: tensor
            for key, tensor in content.get("model", content).items()
            if not re.search(_COMPUTED_TENSORS, key)
        }
        classes = tuple(content["classes"]) if "classes" in content else None
        author = content.get("__author__", "") if content.get("matching_heuristics") else None
        return cls(path, state_dict, classes, author=author)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "InitialWeights | None":
        """Read MODEL.WEIGHTS, or else the model that MODEL.PRETRAINED names. Return None if both are empty."""
        if cfg.MODEL.WEIGHTS:
            return cls.read(cfg.MODEL.WEIGHTS)
        if not cfg.MODEL.PRETRAINED:
            return None
        if cfg.MODEL.PRETRAINED not in PRETRAINED_MODELS:
            raise CoalError(f"MODEL.PRETRAINED {cfg.MODEL.PRETRAINED}: must be one of {', '.join(PRETRAINED_MODELS)}")
        return cls.read(PRETRAINED_DIRECTORY / cfg.MODEL.PRETRAINED / MODEL_FILE)

    @classmethod
    def _from_stored_model(cls, path: Path, stored_model: StoredModel) -> "InitialWeights":
        # A model file omits the keys that have Detectron2's defaults.
        config_values = (
            dict(flatten_config(build_default_config(stored_model.config_values))) | stored_model.config_values
        )
        return cls(path, stored_model.weights, stored_model.classes, config_values)

    def get_inherited_values(self, cfg: CfgNode) -> ConfigValues:
        """Return the config values that these weights were trained with, and that no tensor's shape shows.

        The surface head and the small mask head are inherited too, because few data sets could train new ones.
        """
        keys = ["MODEL.MFCCM.CONTRAST_STEM", "MODEL.DIRUNET.CONTRAST_STEM"]
        if cfg.MODEL.META_ARCHITECTURE != "GeneralizedRCNN":
            keys.append("MODEL.GROUND.ENABLED")
        if self.config_values.get("MODEL.RPN.IN_FEATURES") == cfg.MODEL.RPN.IN_FEATURES:
            keys.append("MODEL.ANCHOR_GENERATOR.SIZES")
        has_same_mask_head = self.config_values.get("MODEL.ROI_MASK_HEAD.NAME") == cfg.MODEL.ROI_MASK_HEAD.NAME
        if has_same_mask_head and not self.requires_widening(cfg):
            keys.append("MODEL.SMALL_MASK_HEAD.ENABLED")
        return {key: self.config_values[key] for key in keys if key in self.config_values}

    def requires_widening(self, cfg: CfgNode) -> bool:
        """Return whether these are the weights of a narrower MFCCM network than `cfg` describes."""
        if "mfccm" not in self.config_values.get("MODEL.BACKBONE.NAME", "") or "mfccm" not in cfg.MODEL.BACKBONE.NAME:
            return False
        source_widths = [*self.config_values["MODEL.MFCCM.WIDTHS"], self.config_values["MODEL.HRFPN.OUT_CHANNELS"]]
        target_widths = [*cfg.MODEL.MFCCM.WIDTHS, cfg.MODEL.HRFPN.OUT_CHANNELS]
        fits = all(source <= target for source, target in zip(source_widths, target_widths))
        return fits and source_widths != target_widths

    def initialize_network(self, network: nn.Module, cfg: CfgNode, classes: Sequence[str]) -> bool:
        """Load these weights into `network`, which was built from `cfg`. Return whether they were widened."""
        if self.requires_widening(cfg):
            narrow_cfg = cfg.clone()
            narrow_cfg.defrost()
            narrow_cfg.merge_from_list(format_overrides({key: self.config_values[key] for key in _WIDTH_KEYS}))
            narrow_cfg.MODEL.MFCCM.BLOCK = self.config_values["MODEL.MFCCM.BLOCK"]
            narrow_cfg.MODEL.SMALL_MASK_HEAD.ENABLED = self.config_values["MODEL.SMALL_MASK_HEAD.ENABLED"]
            narrow_network = build_network(narrow_cfg, self.path)
            self.load_matching_tensors(narrow_network, _get_box_head_classes(dict(flatten_config(cfg)), classes))
            try:
                missing_keys = load_widened_weights(network, narrow_network)
            except ValueError as error:
                logger.warning("%s: cannot be widened into this network: %s", self.path, error)
            else:
                logger.info("Widened these weights into the network, whose additional channels start with no effect")
                self._log_keys("are not in the file, and keep their initialization", missing_keys)
                return True
        self.load_matching_tensors(network, _get_box_head_classes(dict(flatten_config(cfg)), classes))
        return False

    def load_matching_tensors(self, network: nn.Module, classes: Sequence[str]) -> None:
        """Load each tensor whose name and shape match, and log the others, as Detectron2's checkpointer does.

        Args:
            classes: the names of the rows of the network's class layer, which are matched by name.
        """
        model_state = network.state_dict()
        source_state = self.state_dict
        if self.author is not None:
            source_state = align_and_update_state_dicts(model_state, source_state, self.author == "Caffe2")

        missing_keys = [key for key in model_state if key not in source_state]
        unexpected_keys = [key for key in source_state if key not in model_state]
        mismatched_keys = []
        matching_state = model_state.copy()
        matching_state._metadata = model_state._metadata  # layer versions, without which some layers convert tensors
        matching_state.clear()
        for key, model_tensor in model_state.items():
            if key in source_state and not key.startswith("classifier."):
                tensor = self._adapt_tensor(key, source_state[key], model_tensor, classes)
                if tensor.shape == model_tensor.shape:
                    matching_state[key] = tensor
                else:
                    mismatched_keys.append(key)
        if not matching_state:
            raise CoalError(f'{self.path}: no tensor matches this model; use its config, or set MODEL.WEIGHTS ""')
        network.load_state_dict(matching_state, strict=False)

        self._log_keys("are not in the file, and keep their initialization", missing_keys)
        self._log_keys("have another shape in the file, and keep their initialization", mismatched_keys)
        self._log_keys("are in the file but not in the model", unexpected_keys)

    def _adapt_tensor(
        self, key: str, tensor: torch.Tensor, model_tensor: torch.Tensor, classes: Sequence[str]
    ) -> torch.Tensor:
        """Convert a color stem to grayscale, and a class layer to `classes`."""
        if tensor.ndim == model_tensor.ndim == 4 and (tensor.shape[1], model_tensor.shape[1]) == (3, 1):
            return tensor.sum(1, keepdim=True)
        extra_row_count = next((count for pattern, count in _CLASS_LAYERS.items() if re.search(pattern, key)), None)
        if extra_row_count is None or (self.classes is None and len(tensor) == len(model_tensor)):
            return tensor
        class_rows, extra_rows = tensor.split([len(tensor) - extra_row_count, extra_row_count])
        source_classes = _get_box_head_classes(self.config_values, self.classes or ())
        rows_by_name = dict(zip(map(normalize_class_name, source_classes), class_rows))
        # A class that the file does not have starts as the mean of those that it has.
        rows = [rows_by_name.get(normalize_class_name(name), class_rows.mean(0)) for name in classes]
        return torch.cat([torch.stack(rows), extra_rows])

    def _log_keys(self, description: str, keys: Sequence[str]) -> None:
        layer_names = dict.fromkeys(key.rpartition(".")[0] for key in keys if not re.search(_UNREPORTED_TENSORS, key))
        if layer_names:
            logger.warning("%s: %d layers %s: %s", self.path, len(layer_names), description, ", ".join(layer_names))


def _get_box_head_classes(config_values: ConfigValues, classes: Sequence[str]) -> Sequence[str]:
    """Return the classes of the network's class layer, which has only one if a classifier alone decides them."""
    if config_values.get("MODEL.CLASSIFIER.ENABLED") and not config_values.get("MODEL.TUNING.CLASS_VOTE"):
        return (DEFAULT_CLASS_NAME,)
    return classes


def _fetch_file(name: str) -> Path:
    try:
        path = Path(PathManager.get_local_path(name))
    except (OSError, AssertionError) as error:
        raise CoalError(f"{name}: could not be downloaded ({error}); download it and pass the file") from None
    if not path.is_file():
        raise CoalError(f"MODEL.WEIGHTS {name}: not found; pass a .safetensors, .pth or .pkl file")
    return path
