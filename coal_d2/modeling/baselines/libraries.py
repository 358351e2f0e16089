"""Imports timm and segmentation-models-pytorch, which the `baselines` extra installs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from coal_d2.utils.errors import CoalError


@contextmanager
def import_model_library(module_name: str, encoder: str, pretrained: bool) -> Iterator[ModuleType]:
    """Yield the library, and translate the errors that it raises while it builds `encoder`.

    Args:
        module_name: "timm" or "segmentation_models_pytorch".
        encoder: the name of the model that will be built.
        pretrained: whether building it downloads weights.
    """
    # Both libraries would download an "hf-hub:..." name, which a config or model file must not be able to trigger.
    if ":" in encoder or "/" in encoder:
        raise ValueError(f"MODEL.BASELINE.ENCODER must be a plain model name without ':' or '/', got '{encoder}'")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        module = import_module(module_name)
    except ImportError:
        raise CoalError(f"{module_name}: not installed; run `pip install timm segmentation-models-pytorch`") from None
    try:
        yield module
    except (OSError, RuntimeError) as error:
        if not pretrained:
            raise ValueError(f"{encoder}: {error}") from None
        raise CoalError(
            f"MODEL.BASELINE.PRETRAINED: no weights for {encoder} could be downloaded from Hugging Face; "
            f"check the network, or set the key to False ({error})"
        ) from None
