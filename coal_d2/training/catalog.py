"""Register a `Dataset` in Detectron2's catalogs."""

from functools import partial
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from coal_d2.data.dataset import Dataset, Sample
from coal_d2.evaluation.results_file import get_image_ids


def register_dataset(name: str, dataset: Dataset) -> None:
    """Register the splits as NAME_train, NAME_val and so on. Masks are RLE, so set INPUT.MASK_FORMAT to "bitmask"."""
    for split, samples in dataset.splits.items():
        split_name = f"{name}_{split}"
        for catalog in (DatasetCatalog, MetadataCatalog):
            if split_name in catalog:
                catalog.remove(split_name)
        DatasetCatalog.register(split_name, partial(_to_dataset_dicts, samples))
        MetadataCatalog.get(split_name).set(thing_classes=list(dataset.classes), evaluator_type="coco")


def _to_dataset_dicts(samples: list[Sample]) -> list[dict[str, Any]]:
    dataset_dicts = []
    for sample, image_id in zip(samples, get_image_ids(samples)):
        annotations = [
            {
                "category_id": annotation.class_id,
                "segmentation": annotation.rle,
                "bbox": annotation.xywh,
                "bbox_mode": BoxMode.XYWH_ABS,
                "iscrowd": int(annotation.crowd),
            }
            for annotation in sample.annotations
        ]
        dataset_dicts.append(
            {
                "file_name": str(sample.path),
                "image_id": image_id,
                "height": sample.height,
                "width": sample.width,
                "annotations": annotations,
            }
        )
    return dataset_dicts
