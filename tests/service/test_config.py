import os
import re

import pytest
from helpers import ROOT

from coal_d2 import CoalError
from coal_d2.service.config import PlantConfig, read_config

CAMERA = '[[cameras]]\nname = "a"\nsource = "rtsp://me:hunter22@127.0.0.1:1/x"\n'


def parse_config(directory, text, encoding="utf-8"):
    path = directory / "plant.toml"
    path.write_text(text, encoding)
    return read_config(path)


def test_defaults_bind_to_loopback_and_disable_protocols(tmp_path):
    config = parse_config(tmp_path, CAMERA)
    assert config.web.host == "127.0.0.1"
    assert (config.opcua, config.modbus, config.mqtt) == (None, None, None)


def test_data_directory_is_relative_to_the_config_file(tmp_path):
    assert parse_config(tmp_path, CAMERA).data == tmp_path / "coal-d2-data"


def test_byte_order_mark_and_crlf_are_accepted(tmp_path):
    config = parse_config(tmp_path, CAMERA.replace("\n", "\r\n"), "utf-8-sig")
    assert config.cameras[0].name == "a"


def test_repr_hides_the_camera_password(tmp_path):
    assert "hunter22" not in repr(parse_config(tmp_path, CAMERA))


def test_example_is_valid_with_every_option_uncommented(tmp_path, monkeypatch):
    monkeypatch.setenv("PAGE_PASSWORD", "long enough")
    text = (ROOT / "examples/plant.toml").read_text()
    config = parse_config(tmp_path, re.sub(r"^# (?!source)(\[|\w+ = )", r"\1", text, flags=re.MULTILINE))
    assert config.opcua.host == "127.0.0.1"
    assert config.modbus.host == "127.0.0.1"
    assert config.cameras[0].sorter.encoder is not None


def test_every_key_is_documented():
    schema = PlantConfig.model_json_schema()
    keys = [key for section in (schema, *schema["$defs"].values()) for key in section["properties"]]
    manual = (ROOT / "docs/plant-file.md").read_text()
    undocumented_keys = [key for key in keys if not re.search(rf"[`.\[]{key}[`.\]]", manual)]
    assert undocumented_keys == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CAMERA + "mm_per_pixl = 1", r"cameras\[1\].mm_per_pixl: there is no such key"),
        (CAMERA + CAMERA.replace('"a"', '"b"') + "line = nan", r"cameras\[2\].line"),
        (CAMERA + CAMERA, "cameras: two entries have the same name"),
        (CAMERA + 'bands = [{figure = "d50_mm", low = 9, high = 3}]', r"bands\[1\]: high must exceed low"),
        (CAMERA + 'camera_file = "none.json"', "camera_file: there is no such file"),
        (CAMERA + "outline = [[0, 0], [1, 1]]", "outline: .*(three|3)"),
        (CAMERA + "densities = {coal = 1400}", r"densities.coal: .*23"),
        (CAMERA + "mm_per_pixel = 1\n[cameras.sorter]\ndistance_mm = 1", r"add an \[mqtt\] section"),
        (CAMERA + '[web]\nhost = "0.0.0.0"', "web: other machines .* set a password"),
        (CAMERA + '[opcua]\nhost = "0.0.0.0"', "opcua: other machines .* set a password"),
        (CAMERA + '[mqtt]\ntls = true\nauthority = "plant.toml"', "mqtt.authority: expected a certificate"),
        (CAMERA + "resolution = [1920, 1080]", "resolution requires a local device"),
        (CAMERA + '[web]\nnames = ["belts.example"]', "set a password"),
        (CAMERA + '[web]\npassword = "hunter2"', "web.password: .*at least 8"),
        (CAMERA + '[web]\npassword = "${NOT_SET}"', "web.password: the environment variable NOT_SET is not set"),
        (CAMERA.replace("rtsp://", ""), "source: there is no such file"),
        (CAMERA.replace('/x"', "/x"), "not valid TOML .*line 3"),
        ('timezone = "Mars/Base"\n' + CAMERA, "timezone"),
        ('shifts = [{name = "A", start = "6am"}]\n' + CAMERA, r"shifts\[1\].start: expected a time of day"),
        ("", "cameras: is missing"),
    ],
)
def test_error_names_the_key_and_omits_passwords(text, message, tmp_path):
    with pytest.raises(CoalError, match=message) as error_info:
        parse_config(tmp_path, text)
    assert "hunter2" not in str(error_info.value)


def test_environment_variable_is_percent_encoded_in_url_credentials(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "a@b/c#")
    config = parse_config(tmp_path, CAMERA.replace("hunter22", "${SECRET}"))
    assert config.cameras[0].source.get_secret_value() == "rtsp://me:a%40b%2Fc%23@127.0.0.1:1/x"


def test_unreadable_key_is_named_as_the_cause(tmp_path, monkeypatch):
    (tmp_path / "a.pem").touch()
    (tmp_path / "a.key").touch()
    monkeypatch.setattr(os, "access", lambda path, _mode: path.suffix != ".key")  # root may read any file
    with pytest.raises(CoalError, match=r"web\.key: .*no permission .*LoadCredential="):
        parse_config(tmp_path, CAMERA + '[web]\ncertificate = "a.pem"\nkey = "a.key"')


def test_unplugged_device_is_a_valid_source(tmp_path):
    text = '[[cameras]]\nname = "a"\nsource = "/dev/v4l/by-id/unplugged"\nresolution = [1920, 1080]'
    assert parse_config(tmp_path, text).cameras[0].source.get_secret_value() == "/dev/v4l/by-id/unplugged"
