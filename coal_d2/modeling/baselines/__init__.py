"""The networks that the papers compare against. Importing this package registers them."""

from coal_d2.modeling.baselines import deeplab, necks, timm_backbone, unets

__all__ = ["deeplab", "necks", "timm_backbone", "unets"]
