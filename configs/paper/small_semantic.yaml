# What `compare --small` lays over every semantic network: full width, but small patches of shrunk frames.
# auto hands a key back to be set from the data.
MODEL: {SEM_SEG_HEAD: {CORE_LOSS_WEIGHT: 1.0}}
INPUT: {RANDOM_FLIP: horizontal, SCALE: auto, MIN_SIZE_TRAIN: auto, MIN_SIZE_TEST: auto, PATCH_SIZE: 64, LUMP_SIZE: 32, AUGMENT: {TURNS: true}}
SOLVER:
  OPTIMIZER: Adam
  IMS_PER_BATCH: 4
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.0
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 20
  MAX_ITER: 500
