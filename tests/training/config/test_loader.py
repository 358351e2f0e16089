from functools import reduce

import pytest
import yaml
from detectron2.config import get_cfg
from helpers import ALL_CONFIGS, CONFIGS

from coal_d2 import CoalError, add_coal_config
from coal_d2.modeling.config_values import MAIN_BRANCH_KEYS, flatten_config
from coal_d2.training.config import load_config
from coal_d2.training.config.loader import COMMAND_LINE, find_user_keys


def write_config(tmp_path, text):
    path = tmp_path / "custom.yaml"
    path.write_text(text)
    return path


@pytest.mark.parametrize("config_file", ALL_CONFIGS)
def test_values_equal_those_of_plain_merge_from_file(config_file):
    expected = get_cfg()
    add_coal_config(expected)
    expected.merge_from_file(str(CONFIGS / config_file))
    expected_values = dict(flatten_config(expected))
    differing_keys = {key for key, value in flatten_config(load_config(config_file)) if value != expected_values[key]}
    # A schedule in epochs replaces Detectron2's default MAX_ITER, and an explicit step count has no narrow run.
    assert differing_keys <= {"FALLBACKS", "SOLVER.MAX_ITER", "SOLVER.NARROW_RUN.ENABLED"}


def test_base_may_be_the_name_of_a_bundled_config(tmp_path):
    cfg = load_config(write_config(tmp_path, "_BASE_: mfccm_mask_rcnn_rt.yaml\nSOLVER: {BASE_LR: 1}"))
    assert cfg.MODEL.HRFPN.OUT_CHANNELS == 32
    assert cfg.SOLVER.BASE_LR == 1.0


def test_override_at_the_default_value_is_explicit():
    assert "INPUT.MIN_SIZE_TEST" in load_config("dirunet").FALLBACKS
    assert "INPUT.MIN_SIZE_TEST" not in load_config("dirunet", ["INPUT.MIN_SIZE_TEST", "800"]).FALLBACKS


def test_auto_resets_a_key_that_the_base_sets():
    cfg = load_config("paper/dirunet", ["INPUT.SCALE", "auto"])
    assert cfg.INPUT.SCALE == 0
    assert "INPUT.SCALE" in cfg.FALLBACKS


def test_numeric_string_stays_a_string():
    assert load_config("dirunet", ["OUTPUT_DIR", "2027"]).OUTPUT_DIR == "2027"


def test_later_schedule_replaces_the_base_schedule():
    solver = load_config("mfccm_mask_rcnn_rt", ["SOLVER.EPOCHS", 3]).SOLVER
    assert (solver.MAX_ITER, solver.EPOCHS, solver.MINUTES) == (0, 3, 0)


def test_empty_weights_disable_the_pretrained_model():
    assert load_config("mfccm_mask_rcnn_rt", ["MODEL.WEIGHTS", ""]).MODEL.PRETRAINED == ""


def test_removed_key_is_ignored():
    assert "STRANDS" not in load_config("mfccm_mask_rcnn", ["SOLVER.STRANDS.COUNT", 0]).SOLVER


def test_user_keys_exclude_those_of_bundled_configs(tmp_path):
    path = write_config(tmp_path, "_BASE_: dirunet.yaml\nSEED: 1")
    assert find_user_keys(path, ["SOLVER.BASE_LR", 1]) == {"SEED": str(path), "SOLVER.BASE_LR": COMMAND_LINE}


def test_config_dumped_by_detectron2_main_branch_loads(tmp_path):
    cfg = load_config("mfccm_mask_rcnn_rt")
    cfg.FALLBACKS = []
    content = yaml.safe_load(cfg.dump())
    for key, value in (MAIN_BRANCH_KEYS | {"SOLVER.FUTURE_KEY": 1}).items():
        *group_names, name = key.split(".")
        reduce(dict.get, group_names, content)[name] = value
    loaded_cfg = load_config(write_config(tmp_path, yaml.safe_dump(content)))
    loaded_cfg.FALLBACKS = []
    assert yaml.safe_load(loaded_cfg.dump()) == yaml.safe_load(cfg.dump())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SOLVER: {BASE_LR: !!python/object/apply:os.mkdir [MARKER]}", "YAML"),
        ("SOLVER: {BASE_RL: 1}", "BASE_RL"),
        ("SOLVER: {MAX_ITER: many}", "MAX_ITER.*many"),
        ("SOLVER: {MAX_ITER: }", "MAX_ITER has no value"),
        ("_BASE_: custom.yaml", "circular"),
        ("_BASE_: absent.yaml", "no such config"),
        ("INPUT: {SCALE: 0.5, MIN_SIZE_TEST: 100}", "both set the input size"),
    ],
)
def test_invalid_file_raises_and_runs_no_code(text, message, tmp_path):
    with pytest.raises(CoalError, match=message):
        load_config(write_config(tmp_path, text.replace("MARKER", str(tmp_path / "marker"))))
    assert not (tmp_path / "marker").exists()
