# B: the MFCCM backbone. Also the FPN row among the necks.
_BASE_: ablation_a.yaml
MODEL:
  BACKBONE: {NAME: build_mfccm_fpn_backbone}
