# Add this file to rule_files in prometheus.yml.
groups:
  - name: jobtrack
    rules:
      - alert: JobtrackSomethingRemains
        # Hosts that share a state directory all report the same value.
        expr: max by (project) (jobtrack_remaining) > 0
        # Time for a sweep to try again, and for its result to arrive.
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "Something of {{ $labels.project }} could not be ended"
          description: "`sudo jobtrack history --all-users --by host` names the host. There, run `sudo jobtrack status --all-users`."

      - alert: JobtrackNoSweepLately
        expr: time() - jobtrack_last_sweep_timestamp_seconds > 30 * 60
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "No sweep has been reported from {{ $labels.instance }} for over half an hour"
          description: "Check `systemctl status jobtrack-sweep jobtrack-metrics` there, and their timers."

      - alert: JobtrackHistoryUnreadable
        expr: jobtrack_history_errors > 0
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "A part of the history cannot be read on {{ $labels.instance }}"
          description: "`sudo jobtrack history --all-users --by host` names it. Until then the counters are missing."
