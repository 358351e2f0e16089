# The paper's model with our stem, as in the shipped models.
_BASE_: ablation_d.yaml
MODEL:
  MFCCM: {CONTRAST_STEM: true}
