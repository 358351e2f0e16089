# Servers that the tests run against. See .ci/run.
channels:
  - conda-forge
dependencies:
  - mediamtx
