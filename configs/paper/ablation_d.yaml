# D: all three parts, the paper's model.
_BASE_: ablation_c.yaml
MODEL:
  ROI_MASK_HEAD: {NAME: MultiscaleMaskHead, NUM_CONV: 1}
