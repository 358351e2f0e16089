"""Meta-architectures for instance and semantic segmentation."""
