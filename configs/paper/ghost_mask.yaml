# Mask R-CNN on GhostNet.
_BASE_: ablation_a.yaml
MODEL:
  BACKBONE: {NAME: build_timm_fpn_backbone}
  BASELINE: {ENCODER: ghostnet_100}
