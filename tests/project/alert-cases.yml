# For `promtool test rules`.
rule_files: [../../docs/recipes/jobtrack-alerts.yml]
evaluation_interval: 5m
tests:
  - name: what remains alerts once for all hosts, unless the next sweep ends it
    interval: 5m
    input_series:
      - {series: 'jobtrack_remaining{project="a/stuck", instance="gpu01"}', values: 1+0x12}
      - {series: 'jobtrack_remaining{project="a/stuck", instance="gpu02"}', values: 1+0x12}
      - {series: 'jobtrack_remaining{project="a/slow", instance="gpu01"}', values: 1 1 1 0+0x9}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples:
          - labels: 'ALERTS{alertname="JobtrackSomethingRemains", alertstate="firing", project="a/stuck", severity="warning"}'
            value: 1

  - name: a host whose sweeps have stopped alerts, and one that sweeps does not
    interval: 5m
    input_series:
      - {series: 'jobtrack_last_sweep_timestamp_seconds{instance="sweeping"}', values: 0+300x12}
      - {series: 'jobtrack_last_sweep_timestamp_seconds{instance="stopped"}', values: 300+0x12}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 55m
        exp_samples:
          - labels: 'ALERTS{alertname="JobtrackNoSweepLately", alertstate="firing", instance="stopped", severity="warning"}'
            value: 1

  - name: a history that stays unreadable alerts
    interval: 5m
    input_series:
      - {series: 'jobtrack_history_errors{instance="gpu01"}', values: 1+0x12}
      - {series: 'jobtrack_history_errors{instance="gpu02"}', values: 0+0x12}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples:
          - labels: 'ALERTS{alertname="JobtrackHistoryUnreadable", alertstate="firing", instance="gpu01", severity="warning"}'
            value: 1

  - name: a Slurm job that cannot be cancelled alerts, and another unknown thing does not
    interval: 5m
    input_series:
      - {series: 'jobtrack_unknown_slurm_jobs{project="a/stuck", instance="gpu01"}', values: 1+0x12}
      - {series: 'jobtrack_unknown_slurm_jobs{project="a/slow", instance="gpu01"}', values: 1 1 0+0x10}
      - {series: 'jobtrack_unknown{project="a/ssh", instance="gpu01"}', values: 1+0x12}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples:
          - labels: 'ALERTS{alertname="JobtrackSlurmJobNotCancelled", alertstate="firing", project="a/stuck", severity="warning"}'
            value: 1

  - name: a runner without the hook's line alerts, and one that is idle or slow to reach the hook does not
    interval: 5m
    input_series:
      # Its one job is seen once. Its line was lost a day ago.
      - {series: 'jobtrack_jobs_without_hook{instance="short-job"}', values: 0 1 0+0x20}
      - {series: 'jobtrack_last_hooked_job_timestamp_seconds{instance="short-job"}', values: -86400+0x22}
      # It has two runners, and one of them has the line.
      - {series: 'jobtrack_jobs_without_hook{instance="half"}', values: 1 1 1 0 1 1 1 0 1 1 1 0}
      - {series: 'jobtrack_last_hooked_job_timestamp_seconds{instance="half"}', values: 0+300x22}
      - {series: 'jobtrack_jobs_without_hook{instance="idle"}', values: 0+0x22}
      - {series: 'jobtrack_last_hooked_job_timestamp_seconds{instance="idle"}', values: -864000+0x22}
      - {series: 'jobtrack_jobs_without_hook{instance="slow"}', values: 0 1 1 0+0x19}
      - {series: 'jobtrack_last_hooked_job_timestamp_seconds{instance="slow"}', values: -86400+0x2 800+0x19}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 45m
        exp_samples:
          - labels: 'ALERTS{alertname="JobtrackJobsWithoutHook", alertstate="firing", instance="short-job", severity="warning"}'
            value: 1
          - labels: 'ALERTS{alertname="JobtrackJobsWithoutHook", alertstate="firing", instance="half", severity="warning"}'
            value: 1

  - name: a hook that cannot write its state directory alerts, and so does a host without the metrics file
    interval: 5m
    input_series:
      - {series: 'node_exporter_build_info{instance="no-file", version="1.5.0"}', values: 1+0x12}
      - {series: 'node_exporter_build_info{instance="read-only", version="1.5.0"}', values: 1+0x12}
      - {series: 'jobtrack_history_errors{instance="read-only"}', values: 0+0x12}
      - {series: 'jobtrack_hook_errors{instance="read-only"}', values: 0 2+0x11}
      - {series: 'node_exporter_build_info{instance="idle", version="1.5.0"}', values: 1+0x12}
      - {series: 'jobtrack_history_errors{instance="idle"}', values: 0+0x12}
      - {series: 'jobtrack_hook_errors{instance="idle"}', values: 0+0x12}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples:
          - labels: 'ALERTS{alertname="JobtrackNoMetrics", alertstate="firing", instance="no-file", severity="warning"}'
            value: 1
          - labels: 'ALERTS{alertname="JobtrackHookFails", alertstate="firing", instance="read-only", severity="warning"}'
            value: 1
