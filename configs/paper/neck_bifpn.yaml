# MFCCM and BiFPN.
_BASE_: ablation_b.yaml
MODEL:
  BACKBONE: {NAME: build_bifpn_backbone}
