"""The `export` command."""

from pathlib import Path

from coal_d2.checkpoint.bundle_manifest import MANIFEST_FILE
from coal_d2.inference.loading import locate_model
from coal_d2.io.output import OutputDirectory
from coal_d2.utils.errors import CoalError, require_detectron2


def export_model(model: Path | str | None, output_directory: Path, *, overwrite: bool = False) -> None:
    """Write an ONNX bundle, which runs without torch or Detectron2.

    Args:
        model: a model file, a run's directory, or the name of a pretrained model. None selects "rt".
        output_directory: the bundle's directory.
        overwrite: whether an earlier export in that directory may be replaced.
    """
    require_detectron2("Exporting")
    from coal_d2.export.bundle import export_bundle  # imports torch

    model_path = locate_model(model).model_path
    if model_path is None:
        raise CoalError(f"{model}: is a bundle already; pass a model.safetensors")
    output = OutputDirectory(output_directory, "export", overwrite, is_protected=lambda name: name == MANIFEST_FILE)
    with output.stage([MANIFEST_FILE]) as staging_directory:
        export_bundle(model_path, staging_directory)
