"""Builders of small label files, for the tests of the data readers."""

import json

import cv2
import numpy as np
from helpers import decode_full_mask

from coal_d2.io.images import write_image

# One image with six elliptical lumps.
IMAGE_SIZE = (120, 160)
LUMP_CLASSES = ["coal"] * 4 + ["gangue"] * 2
CLASS_COUNTS = {"coal": 4, "gangue": 2}
_CENTERS = [(22, 20), (66, 24), (130, 20), (24, 70), (80, 92), (128, 66)]
_CONTOURS = [cv2.ellipse2Poly(center, (16, 11), 30 * index, 0, 360, 12) for index, center in enumerate(_CENTERS)]
POLYGONS = [contour + 0.5 for contour in _CONTOURS]  # through the pixel centers
INSTANCE_IDS = np.zeros(IMAGE_SIZE, np.uint8)
for _instance_id, _contour in enumerate(_CONTOURS, 1):
    cv2.fillPoly(INSTANCE_IDS, [_contour], _instance_id)
INSTANCE_MASKS = [instance_id == INSTANCE_IDS for instance_id in range(1, 7)]
LUMP_IMAGE = np.dstack([np.uint8([90, 20, 20, 20, 20, 200, 200])[INSTANCE_IDS]] * 3)

# One blank image with two boxes.
BOX_IMAGE = np.zeros((50, 100, 3), np.uint8)
BOXES_XYWH = {"coal": [10, 20, 30, 10], "gangue": [50, 5, 20, 40]}
BOXES_XYXY = {name: (x, y, x + width, y + height) for name, (x, y, width, height) in BOXES_XYWH.items()}
YOLO_BOXES = "0 .25 .5 .3 .2\r\n1 .6 .5 .2 .8 0.93\r\n"


def write_files(directory, files):
    """Write images (arrays), bytes, text or JSON (dicts) by relative path, and return `directory`."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(exist_ok=True, parents=True)
        if isinstance(content, np.ndarray):
            write_image(path, content)
        elif isinstance(content, dict):
            path.write_text(json.dumps(content))
        elif isinstance(content, str):
            path.write_bytes(content.encode())
        else:
            path.write_bytes(content)
    return directory


def build_lump_coco(segmentations, file_name="a.png", image_size=IMAGE_SIZE, **annotation_fields):
    """Return a COCO file of one image, with a segmentation for each of the six lumps."""
    category_ids = {"coal": 1, "gangue": 2}
    annotations = [
        {"id": index, "image_id": 1, "category_id": category_ids[name], "segmentation": segmentation}
        | annotation_fields
        for index, (name, segmentation) in enumerate(zip(LUMP_CLASSES, segmentations))
    ]
    return {
        "images": [{"id": 1, "file_name": file_name, "height": image_size[0], "width": image_size[1]}],
        "categories": [{"id": category_id, "name": name} for name, category_id in category_ids.items()],
        "annotations": annotations,
    }


def build_voc_boxes(encoding="utf-8"):
    """Return a VOC file of the two boxes, in inclusive indices from 1, whose <filename> is out of date."""
    objects = "".join(
        f"<object><name>{name}</name><difficult>0</difficult><bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin>"
        f"<xmax>{x1}.0</xmax><ymax>{y1}</ymax></bndbox></object>"
        for name, (x0, y0, x1, y1) in BOXES_XYXY.items()
    )
    size = "<size><width>100</width><height>50</height></size>"
    declaration = f'<?xml version="1.0" encoding="{encoding}"?>'
    return f"{declaration}<annotation><filename>old.jpg</filename>{size}{objects}</annotation>".encode(encoding)


def get_only_sample(dataset):
    (sample,) = dataset
    return sample


def assert_has_six_lumps(dataset, expected_counts=CLASS_COUNTS):
    assert dataset.problems.errors == []
    assert dataset.count_instances() == expected_counts
    masks = [decode_full_mask(annotation) for annotation in get_only_sample(dataset).instances]
    for expected_mask in INSTANCE_MASKS:
        assert max((mask & expected_mask).sum() / (mask | expected_mask).sum() for mask in masks) > 0.88


def assert_has_two_boxes(dataset):
    assert dataset.problems.errors == []
    annotations = get_only_sample(dataset).annotations
    assert [annotation.is_box for annotation in annotations] == [True, True]
    boxes = {dataset.classes[annotation.class_id]: np.round(annotation.xywh, 3).tolist() for annotation in annotations}
    assert boxes == BOXES_XYWH
