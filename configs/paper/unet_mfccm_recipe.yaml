# U-Net as a row of the MFCCM paper's Table 7.
_BASE_: base_mfccm.yaml
MODEL:
  META_ARCHITECTURE: CoalSemanticSegmentor
  SEM_SEG_HEAD: {NAME: CoalSemSegHead}
  BACKBONE: {NAME: build_unet_backbone}
