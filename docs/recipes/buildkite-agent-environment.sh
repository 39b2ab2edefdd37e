#!/bin/bash
# Add this line to the file `environment` in the agent's hooks-path, such as /etc/buildkite-agent/hooks.
eval "$(jobtrack hook)"
