# Copy this file to .github/workflows/gpu-tests.yml.
name: GPU tests
on: push

jobs:
  gpu-tests:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      - run: jobtrack sweep --include-recent || true
      - run: jobtrack wait --gpu all --deadline 5m
      # A cancel signals only the step's shell, hence `exec`. The kill comes 10 s later, hence the shorter grace.
      - run: exec jobtrack run --grace 5s -- pytest
      - if: always()
        run: jobtrack reap || true
