"""Model files: weights, config and class names together, in formats that cannot execute code.

A file holds a lump model, optionally followed by a foreign object model. `Segmenter` composes the two.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import GeneralizedRCNN, build_model
from torch import nn

from coal_d2.checkpoint.migrations import MODEL_FORMAT_VERSION, migrate_config_values, migrate_model_metadata
from coal_d2.checkpoint.weight_files import read_pth, write_pth
from coal_d2.io.files import read_yaml, validate_format_version, write_bytes
from coal_d2.modeling.config_values import ConfigValues, build_frozen_config, drop_unknown_keys, flatten_config
from coal_d2.modeling.meta_arch.rcnn import build_plain_detector_spec
from coal_d2.modeling.meta_arch.torch_backend import is_plain_detector
from coal_d2.processing.model_spec import MODEL_FILE, ModelSpec
from coal_d2.utils.errors import CoalError

CONFIG_FILE = "config.yaml"
FINAL_WEIGHTS_FILE = "model_final.pth"
COMPOSED_MODEL_FILES = (MODEL_FILE, FINAL_WEIGHTS_FILE, CONFIG_FILE)

_FOREIGN_PREFIX = "foreign."  # of the second model's state-dict keys, which are then those of `CoalRCNN.foreign`
_METADATA_FIELDS = ("threshold", "notice", "score", "gmacs", "confusion")  # of TrainedModel, stored under these names
_STORED_KEY_PREFIXES = ("MODEL.", "INPUT.", "TEST.DETECTIONS_PER_IMAGE")
_UNSTORED_KEY_PREFIXES = (
    "MODEL.WEIGHTS",
    "MODEL.DEVICE",
    "MODEL.PRETRAINED",
    "MODEL.BASELINE.PRETRAINED",
    "MODEL.FOREIGN",
    "INPUT.AUGMENT.",
)
_REGISTRY_ERROR = re.compile(r"No object named '(?P<name>.*)' found in '(?P<registry>.*)' registry")


def build_network(cfg: CfgNode, source: object) -> nn.Module:
    """Call Detectron2's `build_model`, converting config errors to a CoalError that names `source`."""
    try:
        return build_model(cfg).to(memory_format=torch.channels_last)
    except (KeyError, ValueError, AssertionError, IndexError) as error:
        if match := _REGISTRY_ERROR.search(str(error)):
            raise CoalError(
                f"{source}: '{match['name']}' is not in the {match['registry']} registry; correct the name, or add "
                "--custom-imports MODULE with the module that registers it"
            ) from None
        raise CoalError(f"{source}: the model cannot be built from this config: {error}") from None


def find_incompatible_keys(model: nn.Module, weights: Mapping[str, torch.Tensor]) -> list[str]:
    """Return the sorted state-dict keys that are missing from `weights`, unexpected, or of a different shape."""
    model_state = model.state_dict()
    unmatched_keys = model_state.keys() ^ weights.keys()
    common_keys = model_state.keys() & weights.keys()
    mismatched_keys = {key for key in common_keys if model_state[key].shape != weights[key].shape}
    return sorted(unmatched_keys | mismatched_keys)


def load_state_strict(model: nn.Module, weights: Mapping[str, torch.Tensor], source: object) -> None:
    """Load `weights` into `model`, or raise a CoalError that names `source` if any key is incompatible."""
    incompatible_keys = find_incompatible_keys(model, weights)
    if incompatible_keys:
        raise CoalError(
            f"{source}: {len(incompatible_keys)} tensors do not fit the model, such as {incompatible_keys[0]}; "
            "use the config and classes that these weights were trained with"
        )
    state = model.state_dict()  # carries the current layer versions, so that no layer applies a legacy conversion
    state.update(weights)
    model.load_state_dict(state)


@dataclass
class TrainedModel:
    """A network with its config, class names and metadata.

    Attributes:
        score: the validation metric by which the best model of a run is selected.
        confusion: `ModelSpec.confusion_matrix`. `threshold`, `notice` and `gmacs` are also as in ModelSpec.
    """

    network: nn.Module
    cfg: CfgNode
    classes: tuple[str, ...]
    threshold: float = 0.5
    notice: str = ""
    score: float = -1.0
    gmacs: float = 0.0
    confusion: Sequence[Sequence[int]] = ()

    @property
    def spec(self) -> ModelSpec:
        return replace(
            _get_network_spec(self.network, self.cfg),
            classes=self.classes,
            threshold=self.threshold,
            parameter_count=sum(parameter.numel() for parameter in self.network.parameters()),
            gmacs=self.gmacs,
            notice=self.notice,
            confusion_matrix=self.confusion,
        )

    def save(self, path: Path, dtype: torch.dtype = torch.float32) -> None:
        """Write a .safetensors file, or a .pth file that Detectron2's checkpointer also reads."""
        save_models(path, [self], dtype)

    @classmethod
    def load(cls, path: Path, device: str = "cpu") -> "TrainedModel":
        """Load a file's lump model, in eval mode. `load_models` also loads its foreign object model."""
        return StoredModel.read(path).build(path, device)


@dataclass
class StoredModel:
    """One model of a model file, before its network is built.

    Attributes:
        weights: the state dict.
        classes: the class names.
        config_values: the config keys that define the model. None of them triggers a download.
        metadata: the remaining fields of TrainedModel. Empty for a training checkpoint.
    """

    weights: dict[str, torch.Tensor]
    classes: tuple[str, ...]
    config_values: ConfigValues
    metadata: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "StoredModel":
        """Read a file's lump model."""
        return read_model_file(path)[0]

    @classmethod
    def from_pth_state(cls, path: Path, state: dict[str, Any]) -> "StoredModel | None":
        """Return the lump model in the content of a .pth file, or None if coal_d2 did not write the file."""
        models = _parse_pth_state(path, state)
        return models[0] if models else None

    def build(self, source: Path, device: str = "cpu") -> TrainedModel:
        """Build the network, in eval mode, and load the weights strictly."""
        cfg = build_frozen_config(self.config_values | {"MODEL.DEVICE": device}, source)
        network = build_network(cfg, source).eval()
        load_state_strict(network, self.weights, source)
        class_count = len(_get_network_spec(network, cfg).classes)
        if len(self.classes) != class_count:
            raise CoalError(f"{source}: {len(self.classes)} class names for {class_count} classes; the file is damaged")
        return TrainedModel(network, cfg, self.classes, **self.metadata)


def read_model_file(path: Path) -> list[StoredModel]:
    """Read the lump model and any foreign object model from a .safetensors or .pth file."""
    if path.suffix == ".pth":
        models = _parse_pth_state(path, read_pth(path))
        if not models:
            raise CoalError(
                f"{path}: holds no class names, or its run's {CONFIG_FILE} is not beside it; "
                f"use a {MODEL_FILE} or {FINAL_WEIGHTS_FILE} that `coal-d2 train` wrote"
            )
        return models
    try:
        with safetensors.safe_open(path, "pt") as stream:
            header = stream.metadata() or {}
        return _parse_models(path, safetensors.torch.load_file(path), header)
    except safetensors.SafetensorError:
        raise _make_damaged_file_error(path) from None


def load_models(path: Path, device: str = "cpu") -> list[TrainedModel]:
    """Load the lump model and any foreign object model, in eval mode."""
    return [stored_model.build(path, device) for stored_model in read_model_file(path)]


def save_models(path: Path, models: Sequence[TrainedModel], dtype: torch.dtype = torch.float32) -> None:
    """Write a lump model, and optionally a foreign object model, to a .safetensors or .pth file."""
    state = models[0].network.state_dict()  # also holds the layer versions, which Detectron2's checkpointer needs
    if len(models) > 1:
        models[1].network.state_dict(destination=state, prefix=_FOREIGN_PREFIX)
    for key, tensor in state.items():
        state[key] = (tensor.to(dtype) if tensor.is_floating_point() else tensor).cpu().contiguous()

    descriptions = []
    for model in models:
        description = {name: getattr(model, name) for name in _METADATA_FIELDS}
        description["classes"] = model.classes
        description["config"] = _select_stored_keys(dict(flatten_config(model.cfg)))
        descriptions.append(description)
    header = {"format_version": str(MODEL_FORMAT_VERSION), "coal_d2": json.dumps({"models": descriptions})}

    if path.suffix == ".pth":
        class_names = [name for model in models for name in model.classes]
        write_pth(path, {"model": state, "classes": class_names} | header)
    else:
        write_bytes(path, safetensors.torch.save(dict(state), header))


def compose_model_files(lump_model_path: Path, foreign_model_path: Path, output_directory: Path) -> None:
    """Write `COMPOSED_MODEL_FILES`, which hold both models, into `output_directory`.

    Args:
        lump_model_path: a model file. If it already has a foreign object model, that one is replaced.
        foreign_model_path: a model file whose classes are foreign objects.
        output_directory: existing files are overwritten, so pass a staging directory.
    """
    lump_model = StoredModel.read(lump_model_path)
    foreign_model = StoredModel.read(foreign_model_path)
    models = [lump_model.build(lump_model_path), foreign_model.build(foreign_model_path)]
    save_models(output_directory / MODEL_FILE, models)
    save_models(output_directory / FINAL_WEIGHTS_FILE, models)
    overrides = {"MODEL.FOREIGN": json.dumps(foreign_model.config_values), "MODEL.DEVICE": "cpu"}
    cfg = build_frozen_config(lump_model.config_values | overrides, lump_model_path)
    write_bytes(output_directory / CONFIG_FILE, cfg.dump().encode())


def _get_network_spec(network: nn.Module, cfg: CfgNode) -> ModelSpec:
    if not is_plain_detector(network):
        return network.spec
    if not isinstance(network, GeneralizedRCNN):
        raise CoalError(
            f"MODEL.META_ARCHITECTURE {cfg.MODEL.META_ARCHITECTURE}: not supported in a model file; "
            "use GeneralizedRCNN, CoalRCNN or CoalSemanticSegmentor"
        )
    return build_plain_detector_spec(network, cfg)


def _parse_pth_state(path: Path, state: dict[str, Any]) -> list[StoredModel]:
    """Return the models in a .pth file, or none if coal_d2 did not write it."""
    if "coal_d2" in state:
        return _parse_models(path, state["model"], state)
    # A training checkpoint has class names, and relies on its run's config.
    config_path = path.with_name(CONFIG_FILE)
    if "classes" not in state or not config_path.is_file():
        return []
    config_values = migrate_config_values(dict(flatten_config(read_yaml(config_path))))
    config_values = _select_stored_keys(drop_unknown_keys(config_values, config_path))
    weights = state.get("average", state["model"])
    return [StoredModel(weights, tuple(state["classes"]), config_values, {})]


def _parse_models(path: Path, weights: Mapping[str, torch.Tensor], header: Mapping[str, Any]) -> list[StoredModel]:
    lump_weights = {}
    foreign_weights = {}
    for key, tensor in weights.items():
        tensor = tensor.float() if tensor.is_floating_point() else tensor
        if key.startswith(_FOREIGN_PREFIX):
            foreign_weights[key.removeprefix(_FOREIGN_PREFIX)] = tensor
        else:
            lump_weights[key] = tensor
    state_dicts = [lump_weights, foreign_weights] if foreign_weights else [lump_weights]

    try:
        version = validate_format_version(path, header["format_version"], MODEL_FORMAT_VERSION)
        descriptions = migrate_model_metadata(json.loads(header["coal_d2"]), version)["models"]
        models = []
        for description, state_dict in zip(descriptions, state_dicts, strict=True):
            config_values = _select_stored_keys(description["config"])
            metadata = {name: description[name] for name in _METADATA_FIELDS}
            models.append(StoredModel(state_dict, tuple(description["classes"]), config_values, metadata))
        return models
    except (KeyError, TypeError, ValueError):
        raise _make_damaged_file_error(path) from None


def _make_damaged_file_error(path: Path) -> CoalError:
    return CoalError(f"{path}: damaged, or not a model written by `coal-d2 train`")


def _select_stored_keys(values: ConfigValues) -> ConfigValues:
    """Return the keys that define the model.

    Detectron2's keys are stored only where they differ from its defaults, since its releases have different keys.
    This project's keys are always stored, so that a later change of default does not change an existing model.
    """
    detectron2_defaults = dict(flatten_config(get_cfg()))
    stored_values = {}
    for key, value in values.items():
        defines_model = key.startswith(_STORED_KEY_PREFIXES) and not key.startswith(_UNSTORED_KEY_PREFIXES)
        is_detectron2_default = key in detectron2_defaults and value == detectron2_defaults[key]
        if defines_model and not is_detectron2_default:
            stored_values[key] = value
    return stored_values
