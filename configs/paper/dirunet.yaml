# DIRU-Net with the paper's recipe.
_BASE_: base_dirunet.yaml
MODEL:
  BACKBONE: {NAME: build_dirunet_backbone}
  DIRUNET: {UPSAMPLE: bilinear}
