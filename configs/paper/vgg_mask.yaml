# Mask R-CNN on VGG-16, with batch norm so that it trains from scratch.
_BASE_: ablation_a.yaml
MODEL:
  BACKBONE: {NAME: build_timm_fpn_backbone}
  BASELINE: {ENCODER: vgg16_bn}
