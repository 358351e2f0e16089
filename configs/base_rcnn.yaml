# What every Mask R-CNN here shares. train_net.py sets the input size, the anchors, the detection limits and the keys
# under FALLBACKS from the data. The values of those keys here are for Detectron2's own tools.
FALLBACKS: [MODEL.ROI_HEADS.NUM_CLASSES, MODEL.PIXEL_MEAN, MODEL.PIXEL_STD]
MODEL:
  META_ARCHITECTURE: CoalRCNN
  MASK_ON: true
  PIXEL_MEAN: [114.0, 114.0, 114.0]
  PIXEL_STD: [58.0, 58.0, 58.0]
  BACKBONE:
    FREEZE_AT: 0
  RESNETS:
    NORM: BN
    OUT_FEATURES: [res2, res3, res4, res5]
  FPN:
    IN_FEATURES: [res2, res3, res4, res5]
  RPN:
    IN_FEATURES: [p2, p3, p4, p5, p6]
  ROI_HEADS:
    NAME: StandardROIHeads
    NUM_CLASSES: 2
    IN_FEATURES: [p2, p3, p4, p5]
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 2
    POOLER_RESOLUTION: 7
  ROI_MASK_HEAD:
    NUM_CONV: 4
    POOLER_RESOLUTION: 14
TEST:
  EVAL_PERIOD: 0
VERSION: 2
