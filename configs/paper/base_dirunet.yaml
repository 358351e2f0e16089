# The DIRU-Net paper's recipe: 128x128 patches at the camera's own scale, plain cross-entropy, Adam, and a tenth of
# the rate after 15 epochs without a gain in accuracy. An epoch is 2,400 patches, the training share of its 4,000.
_BASE_: ../base_semantic.yaml
MODEL:
  SEM_SEG_HEAD: {CORE_LOSS_WEIGHT: 0.0}
  TUNING: {ENABLED: false}
INPUT:
  RANDOM_FLIP: none
  SCALE: 1.0
  PATCH_SIZE: 128
  ENHANCE: true
  AUGMENT: {TURNS: false, ZOOM: 1.0, LIGHT: 0.0, COLOUR: 0.0, DUST: 0.0, BLUR: 0.0, NOISE: 0.0, COPY_PASTE: 0.0}
SOLVER:
  OPTIMIZER: Adam
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.0
  LR_SCHEDULER_NAME: Plateau
  GAMMA: 0.1
  PLATEAU_EPOCHS: 15
  PLATEAU_METRIC: accuracy
  WARMUP_ITERS: 0
  EPOCHS: 100
  EPOCH_SIZE: 2400
