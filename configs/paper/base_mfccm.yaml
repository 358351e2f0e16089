# The MFCCM paper's Table 3: from scratch, 100 epochs of 50 steps. It gives no decay, so there is none;
# the warm-up and clipping are ours, and keep a network trained from scratch from diverging.
_BASE_: ../base_rcnn.yaml
MODEL:
  META_ARCHITECTURE: GeneralizedRCNN
INPUT:
  MIN_SIZE_TRAIN: [480]
  MIN_SIZE_TEST: 480
  PATCH_SIZE: 0
  ENHANCE: false
  AUGMENT: {TURNS: false, ZOOM: 1.0, LIGHT: 0.0, COLOUR: 0.0, DUST: 0.0, BLUR: 0.0, NOISE: 0.0, COPY_PASTE: 0.0}
SOLVER:
  OPTIMIZER: SGD
  IMS_PER_BATCH: 4
  BASE_LR: 0.004
  MOMENTUM: 0.9
  WEIGHT_DECAY: 0.0001
  LR_SCHEDULER_NAME: WarmupMultiStepLR
  STEPS: []
  WARMUP_ITERS: 100
  MAX_ITER: 5000
  CLIP_GRADIENTS: {ENABLED: true, CLIP_TYPE: norm, CLIP_VALUE: 10.0, TOGETHER: true}
