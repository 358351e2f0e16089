"""Rendered belt images and videos with known ground truth. This package does not import torch.

A seed determines the output, so the order of the random draws is part of each function's behavior. The literal ranges
of those draws are appearance parameters without a physical unit, unless a name or a docstring states one.
"""
