# MFCCM and PAN.
_BASE_: ablation_b.yaml
MODEL:
  BACKBONE: {NAME: build_pan_backbone}
