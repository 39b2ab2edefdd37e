# Copy this file to .buildkite/pipeline.yml.
steps:
  - label: GPU tests
    commands:
      - jobtrack sweep --include-recent || true
      - jobtrack wait --gpu all --deadline 5m
      # With `exec` the agent waits for the clean-up after a cancel. It kills 10 s later, hence the shorter grace.
      - exec jobtrack run --grace 5s -- pytest
