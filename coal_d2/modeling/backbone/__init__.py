"""The MFCCM backbone, the HR-FPN neck and DIRU-Net."""
