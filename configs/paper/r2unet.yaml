# R2U-Net as in the DIRU-Net paper's Table 2.
_BASE_: base_dirunet.yaml
MODEL:
  BACKBONE: {NAME: build_r2unet_backbone}
