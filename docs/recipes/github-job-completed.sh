#!/bin/bash
# In the runner's .env file: ACTIONS_RUNNER_HOOK_JOB_COMPLETED=/path/to/github-job-completed.sh
jobtrack hook --end || true
