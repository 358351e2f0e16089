"""The unattended plant service. It requires the `serve` extra and does not import torch."""
