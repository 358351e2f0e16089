"""Automatic labeling with SAM 2.1: frame selection, pseudo-labels, and the conversion of boxes to masks."""
