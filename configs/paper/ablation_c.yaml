# C: MFCCM and HR-FPN. Also the HR-FPN row among the necks.
_BASE_: ablation_b.yaml
MODEL:
  BACKBONE: {NAME: build_mfccm_hrfpn_backbone}
