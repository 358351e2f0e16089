# What every semantic network here shares. The class count and input size are set from the data, and so is
# INPUT.ENHANCE: on for one class, off for several, whose colour and brightness it would discard.
FALLBACKS: [MODEL.SEM_SEG_HEAD.NUM_CLASSES, MODEL.PIXEL_MEAN, MODEL.PIXEL_STD]
MODEL:
  META_ARCHITECTURE: CoalSemanticSegmentor
  MASK_ON: true  # so that Detectron2's own mapper passes the masks on
  PIXEL_MEAN: [114.0, 114.0, 114.0]
  PIXEL_STD: [58.0, 58.0, 58.0]
  BACKBONE:
    FREEZE_AT: 0
  SEM_SEG_HEAD:
    NAME: CoalSemSegHead
    NUM_CLASSES: 2
INPUT:
  PATCH_SIZE: 128
  LUMP_SIZE: 40
SOLVER:
  IMS_PER_BATCH: 8
VERSION: 2
