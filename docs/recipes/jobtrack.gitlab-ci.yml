# include:
#   - local: ci/jobtrack.gitlab-ci.yml
#
# gpu-tests:
#   extends: .jobtrack
#   timeout: 1h
#   script:
#     - jobtrack run -- pytest --jobtrack

.jobtrack:
  variables:
    JOBTRACK_OUTPUT_DIR: $CI_PROJECT_DIR/jobtrack-output
    # Some minutes below the job's timeout. The job's own timeout skips after_script; this one does not.
    RUNNER_SCRIPT_TIMEOUT: 55m
  before_script:
    - jobtrack sweep || true
  after_script:
    - jobtrack reap --junit "$JOBTRACK_OUTPUT_DIR/leaks.xml"
  artifacts:
    when: always
    paths:
      - jobtrack-output/
    reports:
      junit: jobtrack-output/leaks.xml
