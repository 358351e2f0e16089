# conda-forge's CUDA builds of Detectron2 and torch. The solver chooses the newest that the installed driver supports.
name: coal-d2-cuda
channels:
  - conda-forge
dependencies:
  - python >=3.12
  - detectron2 0.6.* cuda*
  - pytorch * cuda*
  - torchvision * cuda*
  - setuptools <82  # Detectron2's model zoo imports pkg_resources
  - pip
  - pip:
      - --editable .
