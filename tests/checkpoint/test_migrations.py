import json

from helpers import ROOT

from coal_d2.checkpoint.bundle_manifest import BundleManifest
from coal_d2.checkpoint.migrations import migrate_config_values, migrate_model_metadata

V4_FOREIGN_BUNDLE = ROOT / "tests" / "formats_v4" / "foreign"


def test_generalized_rcnn_of_an_earlier_release_becomes_coal_rcnn():
    assert migrate_config_values({})["MODEL.META_ARCHITECTURE"] == "CoalRCNN"


def test_generalized_rcnn_of_this_release_is_unchanged():
    values = {"MODEL.META_ARCHITECTURE": "GeneralizedRCNN", "MODEL.TUNING.ENABLED": True}
    assert migrate_config_values(values) == values


def test_nested_foreign_model_becomes_a_second_model():
    foreign_config = json.dumps({"MODEL.ROI_HEADS.NUM_CLASSES": 2})
    metadata = {
        "classes": ["coal", "rod", "wood"],
        "foreign_threshold": 0.7,
        "config": {"MODEL.FOREIGN": foreign_config},
    }
    lump_model, foreign_model = migrate_model_metadata(metadata, 4)["models"]
    assert lump_model["classes"] == ["coal"]
    assert foreign_model["classes"] == ["rod", "wood"]
    assert foreign_model["threshold"] == 0.7


def test_migrated_manifest_survives_a_round_trip(tmp_path):
    manifest = BundleManifest.read(V4_FOREIGN_BUNDLE)
    manifest.write(tmp_path)
    assert [model.spec.classes for model in manifest.models] == [("coal",), ("wood",)]
    assert json.dumps(BundleManifest.read(tmp_path), default=vars) == json.dumps(manifest, default=vars)
