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

      - alert: JobtrackSlurmJobNotCancelled
        expr: max by (project) (jobtrack_unknown_slurm_jobs) > 0
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "A Slurm job of {{ $labels.project }} could not be cancelled, or not be checked"
          description: "`sudo jobtrack history --all-users --by host` names the host. There, `journalctl -u jobtrack-sweep` has the error."

      - alert: JobtrackJobsWithoutHook
        # Such jobs are seen for over a quarter of the time, or one is seen and no job has called the hook lately.
        expr: |
          avg_over_time(jobtrack_jobs_without_hook[1h]) > 0.25 or
          (max_over_time(jobtrack_jobs_without_hook[1h]) > 0 unless time() - jobtrack_last_hooked_job_timestamp_seconds < 2 * 3600)
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "CI jobs run without jobtrack's hook on {{ $labels.instance }}"
          description: "Check the hook's line in the runner's configuration, and run `jobtrack doctor` in a job there."

      - alert: JobtrackHookFails
        expr: jobtrack_hook_errors > 0
        labels:
          severity: warning
        annotations:
          summary: "jobtrack's hook has logged a problem on {{ $labels.instance }} in the last hour"
          description: "There, `jobtrack doctor` shows it. Run that as the runner's user."

      - alert: JobtrackNoMetrics
        # If Prometheus also scrapes hosts without a runner, select the runners: node_exporter_build_info{job="runners"}
        expr: group by (instance) (node_exporter_build_info) unless on (instance) jobtrack_history_errors
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "node_exporter on {{ $labels.instance }} has no metrics of jobtrack"
          description: "Check `systemctl status jobtrack-metrics` there, and that it writes to the textfile collector's folder."
