"""COCO, lump and pixel metrics. Only `evaluator` and `catalog_reader` import Detectron2."""
