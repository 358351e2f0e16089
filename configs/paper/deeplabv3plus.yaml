# DeepLabV3+ as a row of the MFCCM paper's Table 7, which names no encoder.
_BASE_: base_mfccm.yaml
FALLBACKS: [MODEL.SEM_SEG_HEAD.NUM_CLASSES]
MODEL:
  META_ARCHITECTURE: CoalSemanticSegmentor
  TUNING: {ENABLED: false}
  SEM_SEG_HEAD: {NAME: CoalSemSegHead, NUM_CLASSES: 2}
  BACKBONE: {NAME: build_deeplabv3plus_backbone}
  BASELINE: {ENCODER: resnet50}
