# promtool test rules monitoring/tests.yml
rule_files: [rules.yml, alerts.yml]
evaluation_interval: 1m

tests:
  - name: rates add up over hosts, through a restart
    interval: 1m
    input_series:
      - {series: 'perfbpfd_forks_total{job="perfbpfd", instance="a", unit="cron.service"}', values: 0+60x10}
      - {series: 'perfbpfd_forks_total{job="perfbpfd", instance="b", unit="cron.service"}', values: 0+120x7 120+120x2}
    promql_expr_test:
      - expr: round(job_unit:perfbpfd_forks:rate5m, 0.001)
        eval_time: 10m
        exp_samples: [{labels: '{job="perfbpfd", unit="cron.service"}', value: 3}]

  - name: a quantile is that of all hosts' calls together
    interval: 1m
    input_series:
      - {series: 'perfbpfd_fsync_duration_seconds_bucket{job="j", instance="a", unit="u", le="1.0"}', values: 0+98x10}
      - {series: 'perfbpfd_fsync_duration_seconds_bucket{job="j", instance="a", unit="u", le="2.0"}', values: 0+98x10}
      - {series: 'perfbpfd_fsync_duration_seconds_bucket{job="j", instance="a", unit="u", le="+Inf"}', values: 0+98x10}
      - {series: 'perfbpfd_fsync_duration_seconds_bucket{job="j", instance="b", unit="u", le="1.0"}', values: 0+0x10}
      - {series: 'perfbpfd_fsync_duration_seconds_bucket{job="j", instance="b", unit="u", le="2.0"}', values: 0+2x10}
      - {series: 'perfbpfd_fsync_duration_seconds_bucket{job="j", instance="b", unit="u", le="+Inf"}', values: 0+2x10}
    promql_expr_test:
      - expr: round(job_unit:perfbpfd_fsync_duration_seconds:p99_5m, 0.001)
        eval_time: 10m
        exp_samples: [{labels: '{job="j", unit="u"}', value: 1.5}]

  - name: a service's errors are those of its own failures, and an encrypted connection alerts nobody
    interval: 1m
    input_series:
      - {series: 'perfbpfd_http_requests_seconds_count{job="j", side="server", unit="u", port="80", status="404"}', values: 0+120x10}
      - {series: 'perfbpfd_http_requests_seconds_count{job="j", side="server", unit="u", port="80", status="502"}', values: 0+60x10}
      - {series: 'perfbpfd_probe_gaps_total{job="j", probe="http_requests", reason="tls"}', values: 0+60x10}
    promql_expr_test:
      - expr: round(job_protocol_side_unit_port:perfbpfd_requests:rate5m, 0.001)
        eval_time: 10m
        exp_samples: [{labels: '{job="j", protocol="http", side="server", unit="u", port="80"}', value: 3}]
      - expr: round(job_protocol_side_unit_port:perfbpfd_request_errors:rate5m, 0.001)
        eval_time: 10m
        exp_samples: [{labels: '{job="j", protocol="http", side="server", unit="u", port="80"}', value: 1}]
    alert_rule_test:
      - {alertname: PerfbpfdProbeGap, eval_time: 10m, exp_alerts: []}

  - name: a daemon that stays away alerts, and one that restarts does not
    interval: 1m
    input_series:
      - {series: 'up{job="perfbpfd", instance="gone"}', values: 1 0+0x9}
      - {series: 'up{job="perfbpfd", instance="back"}', values: 1+0x8 0 0}
      - {series: 'up{job="node", instance="other"}', values: 0+0x10}
    alert_rule_test:
      - alertname: PerfbpfdDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: perfbpfd, instance: gone}
            exp_annotations: {summary: perfbpfd on gone does not answer}

  - name: a failed probe alerts, and one that waits for a module does not
    interval: 1m
    input_series:
      - {series: 'perfbpfd_probe_state{instance="a", probe="x", state="failed", reason="absent"}', values: 1+0x10}
      - {series: 'perfbpfd_probe_state{instance="a", probe="y", state="waiting", reason="module"}', values: 1+0x10}
      - {series: 'perfbpfd_probe_state{instance="a", probe="z", state="attached"}', values: 1+0x10}
    alert_rule_test:
      - {alertname: PerfbpfdProbeDown, eval_time: 4m}
      - alertname: PerfbpfdProbeDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, probe: x, state: failed, reason: absent}
            exp_annotations: {summary: x on a is failed (absent)}

  - name: a gap alerts for a while, also the first of its reason, and even if it fell between two scrapes
    interval: 1m
    input_series:
      - {series: 'perfbpfd_probe_gaps_total{instance="a", probe="calm", reason="restart"}', values: 0+0x40}
      - {series: 'perfbpfd_probe_gaps_total{instance="a", probe="many", reason="restart"}', values: 0+0x19 1+0x20}
      - {series: 'perfbpfd_probe_gaps_total{instance="a", probe="hot", reason="suspended"}', values: _x20 1+0x20}
    alert_rule_test:
      - {alertname: PerfbpfdProbeGap, eval_time: 19m}
      - alertname: PerfbpfdProbeGap
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, probe: many, reason: restart}
            exp_annotations: {summary: many on a may have missed hits (restart)}
          - exp_labels: {severity: warning, instance: a, probe: hot, reason: suspended}
            exp_annotations: {summary: hot on a may have missed hits (suspended)}
      - {alertname: PerfbpfdProbeGap, eval_time: 36m}

  - name: lasting losses alert; a trickle, a burst and an idle probe do not
    interval: 1m
    input_series:
      - {series: 'perfbpfd_probe_hits_total{instance="a", probe="lossy"}', values: 0+100x20}
      - {series: 'perfbpfd_probe_lost_total{instance="a", probe="lossy", reason="missed_return"}', values: 0+25x20}
      - {series: 'perfbpfd_probe_hits_total{instance="a", probe="trickle"}', values: 0+100000x20}
      - {series: 'perfbpfd_probe_lost_total{instance="a", probe="trickle", reason="expired"}', values: 0+1x20}
      - {series: 'perfbpfd_probe_hits_total{instance="a", probe="burst"}', values: 0+100x20}
      - {series: 'perfbpfd_probe_lost_total{instance="a", probe="burst", reason="expired"}', values: 0+0x12 50+0x7}
      - {series: 'perfbpfd_probe_hits_total{instance="a", probe="idle"}', values: 0+0x20}
      - {series: 'perfbpfd_probe_lost_total{instance="a", probe="idle", reason="expired"}', values: 0+0x20}
    alert_rule_test:
      - alertname: PerfbpfdProbeLosingHits
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, probe: lossy, reason: missed_return}
            exp_annotations: {summary: lossy on a loses 25% of its hits (missed_return)}

  - name: lasting skips alert, also for a probe without books; a trickle does not
    interval: 1m
    input_series:
      - {series: 'perfbpfd_probe_hits_total{instance="a", probe="skipped"}', values: 0+100x20}
      - {series: 'perfbpfd_probe_missed_total{instance="a", probe="skipped"}', values: 0+1x20}
      - {series: 'perfbpfd_probe_hits_total{instance="a", probe="trickle"}', values: 0+100000x20}
      - {series: 'perfbpfd_probe_missed_total{instance="a", probe="trickle"}', values: 0+1x20}
      - {series: 'perfbpfd_probe_missed_total{instance="a", probe="own"}', values: 0+1x20}
      - {series: 'perfbpfd_probe_missed_total{instance="a", probe="never"}', values: 7+0x20}
    alert_rule_test:
      - alertname: PerfbpfdProbeSkipped
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, probe: skipped}
            exp_annotations: {summary: "The kernel skips skipped on a, so it counts too little"}
          - exp_labels: {severity: warning, instance: a, probe: own}
            exp_annotations: {summary: "The kernel skips own on a, so it counts too little"}

  - name: lost events and overflow alert only while they grow
    interval: 1m
    input_series:
      - {series: 'perfbpfd_probe_events_lost_total{instance="a", probe="x"}', values: 0+5x15 75+0x10}
      - {series: 'perfbpfd_probe_overflow_total{instance="a", probe="x"}', values: 0+5x15 75+0x10}
    alert_rule_test:
      - alertname: PerfbpfdProbeLosingEvents
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, probe: x}
            exp_annotations: {summary: "x on a loses events: filter it, or raise ring_pages"}
      - alertname: PerfbpfdProbeOverflowing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, probe: x}
            exp_annotations: {summary: x on a has more label sets than max_series}
      - {alertname: PerfbpfdProbeLosingEvents, eval_time: 25m}
      - {alertname: PerfbpfdProbeOverflowing, eval_time: 25m}

  - name: a failed reload alerts until one succeeds
    interval: 1m
    input_series:
      - {series: 'perfbpfd_config_last_reload_successful{instance="a"}', values: 1 0+0x7 1}
    alert_rule_test:
      - alertname: PerfbpfdReloadFailed
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "perfbpfd on a refused its new configuration; its log says why"}
      - {alertname: PerfbpfdReloadFailed, eval_time: 9m}

  - name: the very first OOM kill alerts, though its labelled series never rises
    interval: 1m
    input_series:
      - {series: 'perfbpfd_probe_recorded_total{instance="a", probe="oom_kills"}', values: 0+0x14 1+0x15}
      - {series: 'perfbpfd_oom_kills_total{instance="a", comm="java"}', values: _x15 1+0x15}
      - {series: 'perfbpfd_probe_recorded_total{instance="a", probe="forks"}', values: 0+9x30}
    promql_expr_test:
      - {expr: 'increase(perfbpfd_oom_kills_total[10m]) > 0', eval_time: 17m}
    alert_rule_test:
      - {alertname: PerfbpfdOomKill, eval_time: 14m}
      - alertname: PerfbpfdOomKill
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, probe: oom_kills}
            exp_annotations: {summary: The OOM killer struck on a; perfbpfd_oom_kills_total names the victim}
      - {alertname: PerfbpfdOomKill, eval_time: 26m}

  - name: a kill before the first scrape alerts on a new daemon, and not on an old one that is newly scraped
    interval: 1m
    input_series:
      - {series: 'perfbpfd_probe_recorded_total{instance="new", probe="oom_kills"}', values: _x20 1+0x15}
      - {series: 'process_start_time_seconds{instance="new"}', values: _x20 1190+0x15}
      - {series: 'perfbpfd_probe_recorded_total{instance="old", probe="oom_kills"}', values: _x20 1+0x15}
      - {series: 'process_start_time_seconds{instance="old"}', values: _x20 0+0x15}
    alert_rule_test:
      - alertname: PerfbpfdOomKill
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: new, probe: oom_kills}
            exp_annotations: {summary: The OOM killer struck on new; perfbpfd_oom_kills_total names the victim}
      - {alertname: PerfbpfdOomKill, eval_time: 31m}

  - name: a task that is stuck alerts while it is, and an old call of another probe does not
    interval: 1m
    input_series:
      - {series: 'perfbpfd_probe_oldest_pending_seconds{instance="a", probe="stuck_tasks"}', values: 0 20+60x4 0}
      - {series: 'perfbpfd_probe_oldest_pending_seconds{instance="a", probe="off_cpu"}', values: 900+60x6}
    alert_rule_test:
      - {alertname: PerfbpfdTaskStuck, eval_time: 2m}
      - alertname: PerfbpfdTaskStuck
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, probe: stuck_tasks}
            exp_annotations: {summary: "A task on a is stuck in the kernel; `perfbpfd pending stuck_tasks` shows where"}
      - {alertname: PerfbpfdTaskStuck, eval_time: 6m}
