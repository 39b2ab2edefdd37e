#!/bin/bash
# Add this line to the file `pre-exit` in the agent's hooks-path. It notes how the job has ended.
jobtrack hook --end || true
