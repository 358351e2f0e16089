"""Augmentations of an image together with its instance id map and surface labels."""
