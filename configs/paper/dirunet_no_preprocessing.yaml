# DIRU-Net on the frames as they are.
_BASE_: dirunet.yaml
INPUT: {ENHANCE: false}
