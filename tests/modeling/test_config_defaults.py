from detectron2.config import get_cfg

from coal_d2 import add_coal_config


def assert_contains_defaults(actual, expected):
    for key, expected_value in expected.items():
        if isinstance(expected_value, dict):
            assert_contains_defaults(actual[key], expected_value)
        else:
            assert actual[key] == expected_value, key


def test_add_coal_config_keeps_detectron2_defaults():
    cfg = get_cfg()
    add_coal_config(cfg)
    assert_contains_defaults(cfg, get_cfg())
