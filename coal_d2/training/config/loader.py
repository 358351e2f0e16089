"""Load a YAML config and its overrides with Detectron2's `merge_from_file` and `merge_from_list`."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import detectron2
import yaml
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager

from coal_d2.checkpoint.migrations import is_config_dump, migrate_run_config
from coal_d2.io.files import read_yaml
from coal_d2.modeling.config_values import (
    ConfigValues,
    build_default_config,
    drop_unknown_keys,
    flatten_config,
    validate_config_values,
)
from coal_d2.utils.errors import CoalError

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
# A wheel has the configs inside the package, and a clone has them beside it.
CONFIG_DIRECTORY = _PACKAGE_DIRECTORY / "configs"
if not CONFIG_DIRECTORY.is_dir():
    CONFIG_DIRECTORY = _PACKAGE_DIRECTORY.parent / "configs"
MODEL_ZOO_DIRECTORY = Path(detectron2.__file__).parent / "model_zoo" / "configs"
COMMAND_LINE = "command line"

SCHEDULE_KEYS = ("SOLVER.MAX_ITER", "SOLVER.EPOCHS", "SOLVER.MINUTES")
MACHINE_KEYS = ("MODEL.DEVICE", "SOLVER.AMP.ENABLED", "DATALOADER.NUM_WORKERS")
SIZE_KEYS = (
    "INPUT.MIN_SIZE_TRAIN",
    "INPUT.MAX_SIZE_TRAIN",
    "INPUT.MIN_SIZE_TEST",
    "INPUT.MAX_SIZE_TEST",
    "INPUT.MIN_SIZE_TRAIN_SAMPLING",
)
# These keys are at `auto` unless a file or an override sets them. See `dataset_defaults.fill_auto_keys`.
AUTO_KEYS = (
    *MACHINE_KEYS,
    *SIZE_KEYS,
    "DATALOADER.FILTER_EMPTY_ANNOTATIONS",
    "INPUT.ENHANCE",
    "INPUT.MASK_FORMAT",
    "INPUT.OUTLINE_FRAME",
    "INPUT.SCALE",
    "INPUT.STOCK_RESIZE",
    "MODEL.ANCHOR_GENERATOR.SIZES",
    "MODEL.CLASSIFIER.ENABLED",
    "MODEL.DIRUNET.CONTRAST_STEM",
    "MODEL.GROUND.ENABLED",
    "MODEL.MFCCM.CONTRAST_STEM",
    "MODEL.PIXEL_MEAN",
    "MODEL.PIXEL_STD",
    "MODEL.POINT_HEAD.NUM_CLASSES",
    "MODEL.ROI_HEADS.NUM_CLASSES",
    "MODEL.RPN.POST_NMS_TOPK_TEST",
    "MODEL.RPN.POST_NMS_TOPK_TRAIN",
    "MODEL.RPN.PRE_NMS_TOPK_TEST",
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN",
    "MODEL.SEM_SEG_HEAD.NUM_CLASSES",
    "MODEL.SMALL_MASK_HEAD.ENABLED",
    "MODEL.TUNING.CLASS_VOTE",
    "SOLVER.NARROW_RUN.MAX_ITER",
    "TEST.DETECTIONS_PER_IMAGE",
)


def load_config(config_file: Path | str, overrides: Sequence[Any] = ()) -> CfgNode:
    """Load a config without running any code in it.

    Args:
        config_file: a path, or a name that `find_config` resolves.
        overrides: KEY VALUE pairs, as for `merge_from_list`.

    Returns:
        A mutable config whose FALLBACKS lists every key that is left at `auto`.
    """
    disable_iopath_telemetry()
    path = find_config(config_file)
    layers = list(_iter_file_layers(path))
    file_values = dict(chain.from_iterable(layer.values.items() for layer in layers))
    override_values = parse_overrides(overrides)
    defaults = build_default_config(file_values | override_values)
    layers.append(_make_layer(override_values, defaults, COMMAND_LINE))

    cfg = _ConfigNode(defaults)
    cfg.merge_from_file(str(path), allow_unsafe=False)
    cfg.merge_from_list(list(chain.from_iterable(_quote_strings(layers[-1].values).items())))

    auto_keys = set(AUTO_KEYS)
    for layer in layers:
        auto_keys = (auto_keys - layer.values.keys()) | layer.auto_keys
    cfg.FALLBACKS = sorted(auto_keys)
    return CfgNode(cfg)


def find_config(name: Path | str, base_directory: Path = Path()) -> Path:
    """Resolve a path, or the name of one of this project's or the model zoo's configs, with or without `.yaml`."""
    name = str(name).removeprefix("detectron2://")
    directories = (
        base_directory,
        CONFIG_DIRECTORY,
        CONFIG_DIRECTORY / "paper",
        CONFIG_DIRECTORY.parent,
        MODEL_ZOO_DIRECTORY,
    )
    for directory in directories:
        for candidate in (directory / name, directory / f"{name}.yaml"):
            if candidate.is_file():
                return candidate
    names = sorted(path.name for path in CONFIG_DIRECTORY.glob("*.yaml") if not path.name.startswith("base"))
    raise CoalError(f"{name}: no such config; pass a file, or one of {', '.join(names)}, paper/...")


def find_user_keys(config_file: Path | str, overrides: Sequence[Any]) -> dict[str, str]:
    """Map each key that the user wrote to its source, which is the user's own file or COMMAND_LINE."""
    sources: dict[str, str] = {}
    for layer in _iter_file_layers(find_config(config_file)):
        is_bundled = any(map(Path(layer.source).resolve().is_relative_to, (CONFIG_DIRECTORY, MODEL_ZOO_DIRECTORY)))
        if not is_bundled:
            sources |= dict.fromkeys(layer.written_keys, layer.source)
    return sources | {key: COMMAND_LINE for key, value in parse_overrides(overrides).items() if value != "auto"}


def parse_overrides(overrides: Sequence[Any]) -> ConfigValues:
    """Convert a list of KEY VALUE pairs to a dictionary."""
    if len(overrides) % 2:
        raise CoalError(f"{overrides[-1]}: overrides must be KEY VALUE pairs")
    return dict(zip(overrides[::2], overrides[1::2]))


def format_overrides(values: ConfigValues) -> list[Any]:
    """Convert a dictionary to a list of KEY VALUE pairs."""
    return list(chain.from_iterable(values.items()))


def disable_iopath_telemetry() -> None:
    """Turn off the usage logging of Detectron2's PathManager, which prints a traceback when a file is opened."""
    PathManager.set_logging(False)


def is_semantic(cfg: CfgNode) -> bool:
    """Return whether `cfg` describes a semantic segmentation model rather than a detector."""
    return cfg.MODEL.META_ARCHITECTURE == "CoalSemanticSegmentor"


@dataclass(frozen=True)
class _Layer:
    """One file of a `_BASE_` chain, or the overrides.

    Attributes:
        source: the file's path, or COMMAND_LINE.
        values: the type-checked values to merge, by dotted key.
        auto_keys: the keys that this layer sets to `auto` or lists under FALLBACKS.
        written_keys: the keys that the layer's author chose, which are none in a dumped config.
        base_path: the file that `_BASE_` names.
    """

    source: str
    values: ConfigValues
    auto_keys: set[str]
    written_keys: set[str]
    base_path: Path | None = None


class _ConfigNode(CfgNode):
    """A CfgNode whose files may name their `_BASE_` without a path, and set keys to `auto`."""

    @classmethod
    def _open_cfg(cls, filename: str) -> io.StringIO:
        layer = _read_file_layer(Path(filename))
        content: dict[str, Any] = {"_BASE_": str(layer.base_path)} if layer.base_path else {}
        for key, value in _quote_strings(layer.values).items():
            *group_names, name = key.split(".")
            node = content
            for group_name in group_names:
                node = node.setdefault(group_name, {})
            node[name] = value
        return io.StringIO(yaml.safe_dump(content))


def _iter_file_layers(path: Path, derived_paths: tuple[Path, ...] = ()) -> Iterator[_Layer]:
    """Yield the layers of `path`'s `_BASE_` chain, starting with the innermost base."""
    if path.resolve() in derived_paths:
        raise CoalError(f"{path}: circular _BASE_ reference")
    layer = _read_file_layer(path)
    if layer.base_path:
        yield from _iter_file_layers(layer.base_path, (*derived_paths, path.resolve()))
    yield layer


def _read_file_layer(path: Path) -> _Layer:
    content = read_yaml(path)
    base_name = content.pop("_BASE_", None)
    values = dict(flatten_config(content))
    if is_config_dump(values):
        values = drop_unknown_keys(migrate_run_config(values, path), path)
        return _Layer(str(path), validate_config_values(values, build_default_config(values), path), set(), set())
    base_path = find_config(str(base_name), path.parent).resolve() if base_name else None
    return _make_layer(values, build_default_config(values), str(path), base_path)


def _make_layer(values: ConfigValues, defaults: CfgNode, source: str, base_path: Path | None = None) -> _Layer:
    default_values = dict(flatten_config(defaults))
    auto_keys = {
        key
        for key, value in values.items()
        if value == "auto" and (key in AUTO_KEYS or not isinstance(default_values.get(key, ""), str))
    }
    values = {
        key: value for key, value in values.items() if key not in auto_keys and not defaults.key_is_deprecated(key)
    }
    values = validate_config_values(values, defaults, source)
    fallback_keys = set(values.pop("FALLBACKS", []))
    written_keys = set(values)

    # A layer's input size replaces that of its bases, even if they specify it in another way.
    size_keys = [key for key in SIZE_KEYS if values.get(key)]
    if values.get("INPUT.SCALE") and size_keys:
        raise CoalError(f"{source}: INPUT.SCALE and {size_keys[0]} both set the input size; remove one")
    if values.get("INPUT.SCALE"):
        auto_keys |= {*SIZE_KEYS, "INPUT.STOCK_RESIZE"} - written_keys
    elif size_keys:
        auto_keys |= {"INPUT.SCALE"} - written_keys

    implied_values = {key: default_values[key] for key in auto_keys}
    # A layer's schedule replaces that of its bases too, even if it has another unit.
    if written_keys.intersection(SCHEDULE_KEYS):
        implied_values = dict.fromkeys(SCHEDULE_KEYS, 0) | {"SOLVER.MINUTES": 0.0} | implied_values
    # An explicit step count is all that is trained.
    if values.get("SOLVER.MAX_ITER") or values.get("SOLVER.EPOCHS"):
        implied_values["SOLVER.NARROW_RUN.ENABLED"] = False
    # An empty MODEL.WEIGHTS means random initialization, as in Detectron2.
    if "MODEL.WEIGHTS" in values:
        implied_values["MODEL.PRETRAINED"] = ""
    return _Layer(source, implied_values | values, auto_keys | fallback_keys, written_keys, base_path)


def _quote_strings(values: ConfigValues) -> ConfigValues:
    """Quote strings, because yacs evaluates them and would read an OUTPUT_DIR named 2027 as a number."""
    return {key: repr(value) if isinstance(value, str) else value for key, value in values.items()}
