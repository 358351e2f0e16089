# MFCCM-Mask R-CNN at the paper's width (256-channel neck and ROIs), with this project's proposals, heads and recipe.
# It starts from the pretrained narrow weights, widened. paper/ablation_d.yaml has the paper's exact network and recipe.
_BASE_: base_rcnn.yaml
# train_net.py takes these from the data, the initial weights and the length of the run.
FALLBACKS:
  - MODEL.MFCCM.CONTRAST_STEM
  - MODEL.ANCHOR_GENERATOR.SIZES
  - TEST.DETECTIONS_PER_IMAGE
  - SOLVER.MAX_ITER
  - SOLVER.WARMUP_ITERS
MODEL:
  PRETRAINED: rt
  CLASSIFIER:
    AUTO: true
  TUNING:
    LARGE_FRAME: 162
    LARGE_LUMP: 120
    RIM_DOUBT: 6.0
    LEAST_COARSE: 0.8
  BACKBONE:
    NAME: build_mfccm_hrfpn_backbone
  MFCCM:
    BRANCHES: 2
    CONTRAST_STEM: true
  HRFPN:
    OUT_FEATURES: [p2, p3, p4, p5]
  PROPOSAL_GENERATOR:
    NAME: CoalRPN
  ANCHOR_GENERATOR:
    SIZES: [[24], [56], [128]]
    ASPECT_RATIOS: [[1.0]]
    OFFSET: 0.5
  RPN:
    IN_FEATURES: [p3, p4, p5]
    NMS_THRESH: 0.7
    BBOX_REG_LOSS_WEIGHT: 2.0
    PRE_NMS_TOPK_TRAIN: 300
    POST_NMS_TOPK_TRAIN: 48
  ROI_HEADS:
    NAME: CoalROIHeads
    IN_FEATURES: [p3]
    BATCH_SIZE_PER_IMAGE: 32
    POSITIVE_FRACTION: 0.6
    IOU_THRESHOLDS: [0.55]
  ROI_BOX_HEAD:
    CLS_AGNOSTIC_BBOX_REG: true
    POOLER_SAMPLING_RATIO: 1
  ROI_MASK_HEAD:
    NAME: MultiscaleMaskHead
    IN_FEATURES: [p2]
    CLS_AGNOSTIC_MASK: true
    NORM: BN
    NUM_CONV: 1
    POOLER_SAMPLING_RATIO: 1
    ROIS_PER_IMAGE: 4
INPUT:
  PATCH_SIZE: 256
  LUMP_SIZE: 78
DATALOADER:
  EMPTY_SHARE: 0.12
SOLVER:
  NARROW_RUN:
    ENABLED: true  # only on a CPU, and only if no step count is set
  OPTIMIZER: AdamW
  IMS_PER_BATCH: 4
  BASE_LR: 0.0001
  WEIGHT_DECAY: 0.05
  WEIGHT_DECAY_BIAS: 0.0
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 50
  MAX_ITER: 10000
  EMA_DECAY: 0.998
  CLIP_GRADIENTS:
    ENABLED: true
    CLIP_TYPE: norm
    CLIP_VALUE: 10.0
    TOGETHER: true
TEST:
  DETECTIONS_PER_IMAGE: 1000
