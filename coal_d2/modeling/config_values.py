"""Configs as flat dictionaries of dotted keys, the form in which model files store them."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from detectron2.config import CfgNode, get_cfg

from coal_d2.modeling.config import add_coal_config
from coal_d2.modeling.postprocess_config import REMOVED_CONFIG_KEYS
from coal_d2.utils.errors import CoalError

logger = logging.getLogger(__name__)

ConfigValues = dict[str, Any]

# Keys that Detectron2's main branch has and its 0.6 release lacks, with the values that reproduce the release.
MAIN_BRANCH_KEYS: ConfigValues = {
    "DATALOADER.REPEAT_SQRT": True,
    "FLOAT32_PRECISION": "",
    "MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER": 0.5,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_NUM_CLASSES": 50,
    "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": False,
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": False,
    "SOLVER.BASE_LR_END": 0.0,
    "SOLVER.NUM_DECAYS": 3,
    "SOLVER.RESCALE_INTERVAL": False,
}


def flatten_config(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the (dotted key, value) pairs of a nested config."""
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def build_default_config(values: Mapping[str, Any] | None = None) -> CfgNode:
    """Return Detectron2's defaults and this project's, plus PointRend's if `values` refer to it."""
    cfg = get_cfg()
    add_coal_config(cfg)
    values = values or {}
    if any(key.startswith("MODEL.POINT_HEAD.") or "PointRend" in str(value) for key, value in values.items()):
        from detectron2.projects.point_rend import add_pointrend_config

        add_pointrend_config(cfg)
    return cfg


def validate_config_values(values: Mapping[str, Any], defaults: CfgNode, source: object) -> ConfigValues:
    """Return `values` converted to the types of their defaults.

    Raises:
        CoalError: naming `source`, for an unknown key or a value of the wrong type.
    """
    cfg = defaults.clone()
    default_values = dict(flatten_config(defaults))
    for key, value in values.items():
        if key in REMOVED_CONFIG_KEYS:
            continue
        if key in default_values:
            _merge_value(cfg, key, value, default_values[key], source)
        elif key not in MAIN_BRANCH_KEYS:
            raise CoalError(f"{source}: {key} is not a config key; see docs/config.md")
        elif str(value) != str(MAIN_BRANCH_KEYS[key]):
            raise CoalError(f"{source}: {key} needs Detectron2's main branch; remove the key")
    return {key: value for key, value in flatten_config(cfg) if key in values}


def _merge_value(cfg: CfgNode, key: str, value: Any, default: Any, source: object) -> None:
    if value is None and default is not None:
        raise CoalError(f"{source}: {key} has no value; set one like {default!r}")
    if isinstance(default, float) and str(value).lstrip("-").isdigit():
        value = float(value)
    # Unquoted, yacs would parse a directory named 2027 as a number. A literal '""' is already a quoted empty string.
    if isinstance(default, str) and isinstance(value, str) and value not in ('""', "''"):
        value = repr(value)
    try:
        cfg.merge_from_list([key, value])
    except (ValueError, AssertionError):
        raise CoalError(f"{source}: {key} takes a value like {default!r}, not {value!r}") from None


def build_frozen_config(values: Mapping[str, Any], source: object) -> CfgNode:
    """Return the default config with `values` applied. `source` names their origin in error messages."""
    cfg = build_default_config(values)
    for key, value in validate_config_values(values, cfg, source).items():
        *parent_names, leaf_name = key.split(".")
        node = cfg
        for parent_name in parent_names:
            node = node[parent_name]
        node[leaf_name] = value
    cfg.freeze()
    return cfg


def drop_unknown_keys(values: Mapping[str, Any], source: object) -> ConfigValues:
    """Drop, with a warning, the keys of a dumped config that only a newer Detectron2 has."""
    defaults = build_default_config(values)
    known_keys = dict(flatten_config(defaults)).keys() | MAIN_BRANCH_KEYS.keys()
    unknown_keys = sorted(values.keys() - known_keys)
    if unknown_keys:
        logger.warning("%s: ignoring keys that this Detectron2 does not have: %s", source, ", ".join(unknown_keys))
    return {key: value for key, value in values.items() if key in known_keys}
