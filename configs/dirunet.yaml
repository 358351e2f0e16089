# DIRU-Net with our best recipe.
_BASE_: base_semantic.yaml
FALLBACKS: [MODEL.DIRUNET.CONTRAST_STEM, SOLVER.WARMUP_ITERS]  # from the initial weights and the length of the run
MODEL:
  PRETRAINED: dirunet
  TUNING:
    LARGE_FRAME: 144
    LARGE_LUMP: 90
    RIM_DOUBT: 5.0
    LEAST_COARSE: 0.8
  BACKBONE:
    NAME: build_dirunet_backbone
  DIRUNET:
    CONTRAST_STEM: true
SOLVER:
  OPTIMIZER: Muon
  IMS_PER_BATCH: 4
  BASE_LR: 0.006
  WEIGHT_DECAY: 0.05
  WEIGHT_DECAY_BIAS: 0.0
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 50
  MAX_ITER: 6000
  EMA_DECAY: 0.998
