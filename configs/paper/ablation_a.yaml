# A: stock Mask R-CNN, ResNet-50 and FPN.
_BASE_: base_mfccm.yaml
MODEL:
  BACKBONE: {NAME: build_resnet_fpn_backbone}
