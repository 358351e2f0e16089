"""Finds the user modules whose code an exported model depends on."""

from collections.abc import Sequence

from detectron2.modeling import BACKBONE_REGISTRY

from coal_d2.checkpoint.model_file import TrainedModel

_LIBRARY_PACKAGES = frozenset(
    {
        "abc",
        "builtins",
        "coal_d2",
        "detectron2",
        "segmentation_models_pytorch",
        "timm",
        "torch",
        "torchvision",
        "typing",
    }
)


def find_custom_modules(models: Sequence[TrainedModel]) -> list[str]:
    """Return the sorted names of the non-library modules that define a layer class or a backbone builder."""
    module_names: set[str] = set()
    for model in models:
        for layer_class in {type(layer) for layer in model.network.modules()}:
            module_names.update(base_class.__module__ for base_class in layer_class.__mro__)
        for builder_name in (model.cfg.MODEL.BACKBONE.NAME, model.cfg.MODEL.BASELINE.BOTTOM_UP):
            if builder_name in BACKBONE_REGISTRY:
                module_names.add(BACKBONE_REGISTRY.get(builder_name).__module__)
    return sorted(name for name in module_names if name.partition(".")[0] not in _LIBRARY_PACKAGES)
