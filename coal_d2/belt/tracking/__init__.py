"""Tracking of lumps on a moving belt: frame sources, motion estimation, camera health and events."""
