"""Read, validate, split and write labeled data sets. This package does not import torch."""
