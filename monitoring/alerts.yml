groups:
  - name: perfbpfd-alerts
    rules:
      - alert: PerfbpfdDown
        expr: up{job="perfbpfd"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "perfbpfd on {{ $labels.instance }} does not answer"

      # To wait for a module is normal: xfs_duration does so on every host without XFS.
      - alert: PerfbpfdProbeDown
        expr: perfbpfd_probe_state{state!="attached", reason!="module"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.probe }} on {{ $labels.instance }} is {{ $labels.state }} ({{ $labels.reason }})"

      - alert: PerfbpfdProbeLosingHits
        expr: |
          rate(perfbpfd_probe_lost_total{reason!="unanswered"}[5m])
            / ignoring (reason) group_left rate(perfbpfd_probe_hits_total[5m]) > 0.001
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.probe }} on {{ $labels.instance }} loses {{ $value | humanizePercentage }} of its hits
            ({{ $labels.reason }})

      # Your own programs keep no count of hits, so for them any lasting skips alert.
      - alert: PerfbpfdProbeSkipped
        expr: |
          rate(perfbpfd_probe_missed_total[5m]) > 0
            unless rate(perfbpfd_probe_missed_total[5m]) <= 0.001 * rate(perfbpfd_probe_hits_total[5m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The kernel skips {{ $labels.probe }} on {{ $labels.instance }}, so it counts too little"

      # The series of a reason is born at 1, which increase() misses. The second half sees that birth.
      # A host that has encrypted connections has them all the time, so those are left to the verdict.
      - alert: PerfbpfdProbeGap
        expr: |
          increase(perfbpfd_probe_gaps_total{reason!~"tls|http2"}[15m]) > 0
          or (perfbpfd_probe_gaps_total{reason!~"tls|http2"} > 0 unless perfbpfd_probe_gaps_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.probe }} on {{ $labels.instance }} may have missed hits ({{ $labels.reason }})"

      - alert: PerfbpfdProbeLosingEvents
        expr: rate(perfbpfd_probe_events_lost_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.probe }} on {{ $labels.instance }} loses events: filter it, or raise ring_pages"

      - alert: PerfbpfdProbeOverflowing
        expr: rate(perfbpfd_probe_overflow_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.probe }} on {{ $labels.instance }} has more label sets than max_series"

      - alert: PerfbpfdReloadFailed
        expr: perfbpfd_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "perfbpfd on {{ $labels.instance }} refused its new configuration; its log says why"

      # A series of perfbpfd_oom_kills_total is born at 1, so increase() misses each victim's first death.
      # The probe's books start at 0. The second half catches a kill before a new host's first scrape.
      - alert: PerfbpfdOomKill
        expr: |
          increase(perfbpfd_probe_recorded_total{probe="oom_kills"}[10m]) > 0
          or (
            (perfbpfd_probe_recorded_total{probe="oom_kills"} > 0)
            unless perfbpfd_probe_recorded_total{probe="oom_kills"} offset 10m
            and ignoring (probe) (time() - process_start_time_seconds < 600)
          )
        labels: {severity: warning}
        annotations:
          summary: "The OOM killer struck on {{ $labels.instance }}; perfbpfd_oom_kills_total names the victim"

      # The kernel's own watchdog for hung tasks waits as long.
      - alert: PerfbpfdTaskStuck
        expr: perfbpfd_probe_oldest_pending_seconds{probe="stuck_tasks"} > 10
        for: 110s
        labels: {severity: warning}
        annotations:
          summary: "A task on {{ $labels.instance }} is stuck in the kernel; `perfbpfd pending stuck_tasks` shows where"
