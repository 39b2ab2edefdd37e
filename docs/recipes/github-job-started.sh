#!/bin/bash
# In the runner's .env file: ACTIONS_RUNNER_HOOK_JOB_STARTED=/path/to/github-job-started.sh
eval "$(jobtrack hook)"
