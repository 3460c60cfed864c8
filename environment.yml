name: tensor-kernel-toolkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - jupyterlab
  - numpy
  - pyopencl
  - pocl-cpu
  - matplotlib-base
  - ipywidgets
  - pip
  - pip:
      - -e .
