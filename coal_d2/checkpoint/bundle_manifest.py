"""The manifest of a bundle: a directory of ONNX graphs that runs without torch.

The field names of the dataclasses here, and of those that they contain, are the keys of bundle.json. Renaming one
needs a new format version and an entry in `migrations`.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from coal_d2.checkpoint.migrations import BUNDLE_FORMAT_VERSION, migrate_bundle_manifest
from coal_d2.io.files import read_json, validate_format_version, write_json
from coal_d2.processing.model_spec import ModelSpec, PostprocessConfig
from coal_d2.processing.preprocessing import Preprocessing
from coal_d2.processing.roi_sampling import RoiSampler
from coal_d2.utils.errors import CoalError

MANIFEST_FILE = "bundle.json"
_GRAPH_PREFIXES = ("", "foreign_")  # of the file names of the lump model and the foreign object model


@dataclass(frozen=True)
class DetectorSpec:
    """The parameters of the steps between a Mask R-CNN's graphs.

    Attributes:
        rpn_strides: the stride of each RPN level.
        cell_anchors: for each RPN level, the XYXY anchors of a cell centered on the origin.
        anchor_offset: the position of an anchor's center within its cell, in strides.
        rpn_box_weights: the RPN's box regression weights.
        min_objectness: the RPN's score threshold.
        min_box_size: the minimum side of a proposal.
        pooled_strides: the strides of the feature maps that follow the RPN's outputs in the dense graph.
        box_weights: the box head's regression weights.
        min_score: the box head's score threshold.
        small_box_size: boxes with an area below the square of this use the small mask head. 0 if there is none.
    """

    rpn_strides: Sequence[int]
    cell_anchors: Sequence[Sequence[Sequence[float]]]
    anchor_offset: float
    rpn_box_weights: Sequence[float]
    min_objectness: float
    min_box_size: float
    proposal_nms_threshold: float
    pooled_strides: Sequence[int]
    box_sampler: RoiSampler
    mask_sampler: RoiSampler
    box_weights: Sequence[float]
    min_score: float
    nms_threshold: float
    small_box_size: int = 0
    small_mask_sampler: RoiSampler | None = None


@dataclass(frozen=True)
class BundledModel:
    """One model of a bundle. `detector` is None for a semantic model."""

    spec: ModelSpec
    detector: DetectorSpec | None

    @property
    def graph_names(self) -> list[str]:
        names = ["dense"]
        if self.detector is not None:
            names += ["box", "mask"]
            if self.detector.small_box_size:
                names.append("small_mask")
        if self.spec.classifier_scale:
            names.append("classes")
        return names


@dataclass(frozen=True)
class BundleManifest:
    """The content of bundle.json.

    Attributes:
        models: the lump model, optionally followed by a foreign object model.
        weights_digest: the SHA-256 of the model file that was exported, or empty if unknown.
    """

    models: Sequence[BundledModel]
    weights_digest: str

    def get_graph_paths(self, directory: Path, model_index: int) -> dict[str, Path]:
        """Return the file of each graph of one model, by graph name."""
        prefix = _GRAPH_PREFIXES[model_index]
        return {name: directory / f"{prefix}{name}.onnx" for name in self.models[model_index].graph_names}

    def write(self, directory: Path) -> None:
        write_json(directory / MANIFEST_FILE, {"format_version": BUNDLE_FORMAT_VERSION} | asdict(self), indent=1)

    @classmethod
    def read(cls, directory: Path) -> "BundleManifest":
        content = read_json(directory / MANIFEST_FILE)
        try:
            version = validate_format_version(directory, content["format_version"], BUNDLE_FORMAT_VERSION)
            content = migrate_bundle_manifest(content, version)
            models = [_parse_model(model) for model in content["models"]]
            if not 1 <= len(models) <= len(_GRAPH_PREFIXES):
                raise ValueError(f"unexpected model count {len(models)}")
            return cls(models, content["weights_digest"])
        except (KeyError, TypeError, ValueError, AttributeError):
            raise CoalError(f"{directory / MANIFEST_FILE}: damaged; export the model again") from None


def _parse_model(content: dict[str, Any]) -> BundledModel:
    spec_fields = dict(content["spec"])
    spec_fields["classes"] = tuple(spec_fields["classes"])
    spec_fields["foreign_classes"] = ()
    spec_fields["preprocessing"] = Preprocessing(**spec_fields["preprocessing"])
    spec_fields["postprocess_config"] = PostprocessConfig(**spec_fields["postprocess_config"])
    if content["detector"] is None:
        return BundledModel(ModelSpec(**spec_fields), None)
    detector_fields = dict(content["detector"])
    for name, value in content["detector"].items():
        if name.endswith("_sampler") and value is not None:
            detector_fields[name] = RoiSampler(**value)
    return BundledModel(ModelSpec(**spec_fields), DetectorSpec(**detector_fields))
