# The second network of `train --foreign`. A rod can be as long as the frame, so its input is the whole frame, downsampled.
_BASE_: mfccm_mask_rcnn_rt.yaml
MODEL:
  CLASSIFIER:
    AUTO: false
  GROUND:
    ENABLED: false
  SMALL_MASK_HEAD:
    ENABLED: false
  TUNING:
    LARGE_FRAME: 100000
    RIM_DOUBT: 0.0
    LEAST_COARSE: 0.0
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 12
  ROI_MASK_HEAD:
    ROIS_PER_IMAGE: 2
INPUT:
  OUTLINE_BOXES: false  # SAM segments the stones within a bent wire, or only a part of the wire
  PATCH_SIZE: 0
  MIN_SIZE_TRAIN: [224]
  MIN_SIZE_TEST: 224
  AUGMENT:
    COPY_PASTE: 0.0
    ZOOM: 1.2
DATALOADER:
  EMPTY_SHARE: 0.3
  BALANCE: 0.7
SOLVER:
  BASE_LR: 0.01  # it has far more to learn than a network for lumps
