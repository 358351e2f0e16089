"""Preprocessing and postprocessing that all inference backends share. Nothing here imports torch."""
