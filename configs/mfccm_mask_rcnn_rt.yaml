# A derivative of the paper's model: the same three components, narrow, for real time on a CPU.
_BASE_: mfccm_mask_rcnn.yaml
MODEL:
  TUNING:
    TILE_PIXELS: 9000000
  MFCCM:
    WIDTHS: [32, 64, 96, 128]
    DEPTHS: [1, 1, 2, 2]
    STEM_KERNEL: 4
  HRFPN:
    OUT_CHANNELS: 32
    SRP_FEATURES: [p3, p4, p5]
  ROI_BOX_HEAD:
    FC_DIM: 128
  ROI_MASK_HEAD:
    CONV_DIM: 32
    ROIS_PER_IMAGE: 6
  SMALL_MASK_HEAD:
    BOX_SIZE: 40  # a short run trains this head less well than pretraining did
SOLVER:
  OPTIMIZER: Muon
  IMS_PER_BATCH: 8
  BASE_LR: 0.005
  MAX_ITER: 6000
