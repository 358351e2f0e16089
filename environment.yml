# Detectron2 has no official PyPI release, so it and its torch come from conda-forge.
# Python 3.13 is the newest for which there is a build, and that build requires this version of torch.
name: coal-d2
channels:
  - conda-forge
dependencies:
  - python 3.13.*
  - detectron2 0.6.* cpu*
  - pytorch 2.9.* cpu_mkl*
  - torchvision
  - setuptools <82  # Detectron2's model zoo imports pkg_resources
  - pip
  - pip:
      - --editable .
