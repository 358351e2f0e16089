"""The inference API: from an image to its lumps, for any model on any backend."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Self

from coal_d2.io.images import BitDepthConverter, ImageLike, load_image
from coal_d2.processing.backend import Backend
from coal_d2.processing.composition import compose_specs, get_foreign_threshold, merge_foreign_objects
from coal_d2.processing.model_spec import ModelSpec
from coal_d2.processing.multiscale import predict_multiscale
from coal_d2.structures.lumps import Lumps
from coal_d2.utils.errors import CoalError

_MAX_SCALE = 8


class Segmenter:
    """Segments the lumps in images. One Segmenter may be called from several threads.

    >>> segmenter = Segmenter.load("output/model.safetensors")
    >>> lumps = segmenter(read_image("belt.jpg"))
    >>> len(lumps), lumps.names, lumps.scores
    """

    def __init__(self, backend: Backend, spec: ModelSpec) -> None:
        self.backend = backend
        self.spec = spec
        self.foreign_segmenter: Segmenter | None = None
        self._to_bgr = BitDepthConverter()

    @classmethod
    def load(
        cls,
        path: Path | str | None = None,
        backend: str = "auto",
        *,
        threshold: float | None = None,
        scale: float | None = None,
        threads: int | None = None,
    ) -> Self:
        """
        Args:
            path: a model.safetensors or model_final.pth, a run's directory, a bundle, or a pretrained model: "rt"
                (the default) or "dirunet".
            backend: "openvino", "onnxruntime", "torch", "cuda-graphs", or "auto" for the fastest that is installed.
            threshold: overrides the model's score threshold.
            scale: overrides the model's resize factor.
            threads: the number of CPU threads for OpenVINO or ONNX Runtime; all by default.
        """
        from coal_d2.inference.loading import open_models

        if threshold is not None and not 0 <= threshold <= 1:
            raise CoalError(f"threshold must be in [0, 1], got {threshold}")
        if scale is not None and not 0 < scale <= _MAX_SCALE:
            raise CoalError(f"scale must be in (0, {_MAX_SCALE}], got {scale}")
        models = open_models(path, backend, threads)
        lump_backend, spec = models[0]
        if threshold is not None:
            spec = replace(spec, threshold=threshold)
        if scale is not None:
            spec = replace(spec, preprocessing=replace(spec.preprocessing, scale=scale))
        segmenter = cls(lump_backend, spec)
        if len(models) > 1:
            segmenter.add_foreign_model(Segmenter(*models[1]))
        return segmenter

    @property
    def classes(self) -> tuple[str, ...]:
        return self.spec.classes

    def add_foreign_model(self, foreign_segmenter: "Segmenter") -> None:
        """Compose this model with one that detects foreign objects, whose classes are appended to `classes`."""
        if self.foreign_segmenter is not None:
            raise ValueError("the Segmenter already has a foreign object model")
        self.foreign_segmenter = foreign_segmenter
        self.spec = compose_specs(self.spec, foreign_segmenter.spec)

    def require_masks(self, model_name: object) -> None:
        """Raise a CoalError that names `model_name` if the model predicts only boxes, which cannot be measured."""
        if not self.spec.has_masks:
            raise CoalError(
                f"{model_name}: has no mask head, and sizes cannot be measured from boxes; "
                "train it with MODEL.MASK_ON True"
            )

    def __call__(self, image: ImageLike, threshold: float | None = None, limit: int | None = None) -> Lumps:
        """
        Args:
            image: an (H, W, 3) BGR or (H, W) grayscale array, a path or a PIL image.
            threshold: the minimum score, by default the model's.
            limit: the maximum number of instances from each model.

        Returns:
            The instances, by descending score.
        """
        image = self._to_bgr(load_image(image))
        if threshold is None:
            threshold = self.spec.threshold
        lumps = predict_multiscale(self.backend, self.spec, image, threshold, limit).lumps
        if self.foreign_segmenter is None:
            return lumps
        foreign_objects = self.foreign_segmenter(image, get_foreign_threshold(self.spec, threshold), limit)
        return merge_foreign_objects(lumps, foreign_objects, self.spec)

    def copy_for_worker(self, worker_count: int) -> Self:
        """Return a copy that uses `1 / worker_count` of the CPU cores, for a thread that processes entire frames."""
        worker_segmenter = copy.copy(self)
        worker_segmenter.backend = self.backend.copy_for_worker(worker_count)
        if self.foreign_segmenter is not None:
            worker_segmenter.foreign_segmenter = self.foreign_segmenter.copy_for_worker(worker_count)
        return worker_segmenter
