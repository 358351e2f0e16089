"""Configs, data loading and the training loop."""
