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
