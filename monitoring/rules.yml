# Sums over hosts. Each takes the rate first, so that one daemon's restart is not mistaken for a fall of the sum.
groups:
  - name: perfbpfd-books
    rules:
      - record: job_probe_state:perfbpfd_probe_state:sum
        expr: sum by (job, probe, state) (perfbpfd_probe_state)
      - record: job_probe:perfbpfd_probe_hits:rate5m
        expr: sum by (job, probe) (rate(perfbpfd_probe_hits_total[5m]))
      - record: job_probe:perfbpfd_probe_recorded:rate5m
        expr: sum by (job, probe) (rate(perfbpfd_probe_recorded_total[5m]))
      - record: job_probe_reason:perfbpfd_probe_lost:rate5m
        expr: sum by (job, probe, reason) (rate(perfbpfd_probe_lost_total[5m]))

  - name: perfbpfd-counts
    rules:
      - record: job_unit:perfbpfd_forks:rate5m
        expr: sum by (job, unit) (rate(perfbpfd_forks_total[5m]))
      - record: job_unit:perfbpfd_execs:rate5m
        expr: sum by (job, unit) (rate(perfbpfd_execs_total[5m]))
      - record: job_unit:perfbpfd_tcp_retransmits:rate5m
        expr: sum by (job, unit) (rate(perfbpfd_tcp_retransmits_total[5m]))
      - record: job_unit:perfbpfd_tcp_resets_received:rate5m
        expr: sum by (job, unit) (rate(perfbpfd_tcp_resets_received_total[5m]))
      - record: job_unit:perfbpfd_udp_receive_drops:rate5m
        expr: sum by (job, unit) (rate(perfbpfd_udp_receive_drops_total[5m]))
      - record: job_reason:perfbpfd_packet_drops:rate5m
        expr: sum by (job, reason) (rate(perfbpfd_packet_drops_total[5m]))
      - record: job_syscall_error:perfbpfd_syscall_errors:rate5m
        expr: sum by (job, syscall, error) (rate(perfbpfd_syscall_errors_total[5m]))
      - record: job_unit:perfbpfd_cpu_throttle_duration_seconds_sum:rate5m
        expr: sum by (job, unit) (rate(perfbpfd_cpu_throttle_duration_seconds_sum[5m]))
      - record: job_unit:perfbpfd_reclaim_stall_seconds_sum:rate5m
        expr: sum by (job, unit) (rate(perfbpfd_reclaim_stall_seconds_sum[5m]))
      - record: job_kind:perfbpfd_softirq_duration_seconds_sum:rate5m
        expr: sum by (job, kind) (rate(perfbpfd_softirq_duration_seconds_sum[5m]))

  # Quantiles do not add up, so the buckets are summed and the quantile is taken last.
  - name: perfbpfd-latencies
    rules:
      - record: job_operation_le:perfbpfd_block_io_duration_seconds_bucket:rate5m
        expr: sum by (job, operation, le) (rate(perfbpfd_block_io_duration_seconds_bucket[5m]))
      - record: job_operation:perfbpfd_block_io_duration_seconds:p99_5m
        expr: histogram_quantile(0.99, job_operation_le:perfbpfd_block_io_duration_seconds_bucket:rate5m)
      - record: job_operation_le:perfbpfd_ext4_duration_seconds_bucket:rate5m
        expr: sum by (job, operation, le) (rate(perfbpfd_ext4_duration_seconds_bucket[5m]))
      - record: job_operation:perfbpfd_ext4_duration_seconds:p99_5m
        expr: histogram_quantile(0.99, job_operation_le:perfbpfd_ext4_duration_seconds_bucket:rate5m)
      - record: job_operation_le:perfbpfd_xfs_duration_seconds_bucket:rate5m
        expr: sum by (job, operation, le) (rate(perfbpfd_xfs_duration_seconds_bucket[5m]))
      - record: job_operation:perfbpfd_xfs_duration_seconds:p99_5m
        expr: histogram_quantile(0.99, job_operation_le:perfbpfd_xfs_duration_seconds_bucket:rate5m)
      - record: job_unit_le:perfbpfd_fsync_duration_seconds_bucket:rate5m
        expr: sum by (job, unit, le) (rate(perfbpfd_fsync_duration_seconds_bucket[5m]))
      - record: job_unit:perfbpfd_fsync_duration_seconds:p99_5m
        expr: histogram_quantile(0.99, job_unit_le:perfbpfd_fsync_duration_seconds_bucket:rate5m)
      - record: job_unit_le:perfbpfd_runqueue_wait_seconds_bucket:rate5m
        expr: sum by (job, unit, le) (rate(perfbpfd_runqueue_wait_seconds_bucket[5m]))
      - record: job_unit:perfbpfd_runqueue_wait_seconds:p99_5m
        expr: histogram_quantile(0.99, job_unit_le:perfbpfd_runqueue_wait_seconds_bucket:rate5m)
      - record: job_unit_le:perfbpfd_tcp_accept_wait_seconds_bucket:rate5m
        expr: sum by (job, unit, le) (rate(perfbpfd_tcp_accept_wait_seconds_bucket[5m]))
      - record: job_unit:perfbpfd_tcp_accept_wait_seconds:p99_5m
        expr: histogram_quantile(0.99, job_unit_le:perfbpfd_tcp_accept_wait_seconds_bucket:rate5m)

  # A service is a unit with a side and the server's port.
  - name: perfbpfd-requests
    rules:
      - record: job_protocol_side_unit_port:perfbpfd_requests:rate5m
        expr: sum by (job, side, unit, port) (rate(perfbpfd_http_requests_seconds_count[5m]))
        labels: {protocol: http}
      - record: job_protocol_side_unit_port:perfbpfd_request_errors:rate5m
        expr: sum by (job, side, unit, port) (rate(perfbpfd_http_requests_seconds_count{status!~"[1-4].."}[5m]))
        labels: {protocol: http}
      - record: job_protocol_side_unit_port_le:perfbpfd_requests_seconds_bucket:rate5m
        expr: sum by (job, side, unit, port, le) (rate(perfbpfd_http_requests_seconds_bucket[5m]))
        labels: {protocol: http}
      - record: job_protocol_side_unit_port:perfbpfd_requests:rate5m
        expr: sum by (job, side, unit, port) (rate(perfbpfd_postgres_queries_seconds_count[5m]))
        labels: {protocol: postgres}
      - record: job_protocol_side_unit_port:perfbpfd_request_errors:rate5m
        expr: sum by (job, side, unit, port) (rate(perfbpfd_postgres_queries_seconds_count{sqlstate!="00000"}[5m]))
        labels: {protocol: postgres}
      - record: job_protocol_side_unit_port_le:perfbpfd_requests_seconds_bucket:rate5m
        expr: sum by (job, side, unit, port, le) (rate(perfbpfd_postgres_queries_seconds_bucket[5m]))
        labels: {protocol: postgres}
      - record: job_protocol_side_unit_port:perfbpfd_requests:rate5m
        expr: sum by (job, side, unit, port) (rate(perfbpfd_redis_commands_seconds_count[5m]))
        labels: {protocol: redis}
      - record: job_protocol_side_unit_port:perfbpfd_request_errors:rate5m
        expr: sum by (job, side, unit, port) (rate(perfbpfd_redis_commands_seconds_count{result="error"}[5m]))
        labels: {protocol: redis}
      - record: job_protocol_side_unit_port_le:perfbpfd_requests_seconds_bucket:rate5m
        expr: sum by (job, side, unit, port, le) (rate(perfbpfd_redis_commands_seconds_bucket[5m]))
        labels: {protocol: redis}
      - record: job_protocol_side_unit_port:perfbpfd_requests:rate5m
        expr: sum by (job, side, unit, port) (rate(perfbpfd_dns_queries_seconds_count[5m]))
        labels: {protocol: dns}
      - record: job_protocol_side_unit_port:perfbpfd_request_errors:rate5m
        expr: sum by (job, side, unit, port) (rate(perfbpfd_dns_queries_seconds_count{rcode!~"NOERROR|NXDOMAIN"}[5m]))
        labels: {protocol: dns}
      - record: job_protocol_side_unit_port_le:perfbpfd_requests_seconds_bucket:rate5m
        expr: sum by (job, side, unit, port, le) (rate(perfbpfd_dns_queries_seconds_bucket[5m]))
        labels: {protocol: dns}
      - record: job_protocol_side_unit_port:perfbpfd_requests_seconds:p99_5m
        expr: histogram_quantile(0.99, job_protocol_side_unit_port_le:perfbpfd_requests_seconds_bucket:rate5m)

  # For hosts with owner_labels. What ran outside any pod is left out.
  - name: perfbpfd-pods
    rules:
      - record: job_namespace_pod:perfbpfd_forks:rate5m
        expr: sum by (job, namespace, pod) (rate(perfbpfd_forks_total{pod!=""}[5m]))
      - record: job_namespace_pod:perfbpfd_execs:rate5m
        expr: sum by (job, namespace, pod) (rate(perfbpfd_execs_total{pod!=""}[5m]))
      - record: job_namespace_pod:perfbpfd_tcp_retransmits:rate5m
        expr: sum by (job, namespace, pod) (rate(perfbpfd_tcp_retransmits_total{pod!=""}[5m]))
      - record: job_namespace_pod:perfbpfd_tcp_resets_received:rate5m
        expr: sum by (job, namespace, pod) (rate(perfbpfd_tcp_resets_received_total{pod!=""}[5m]))
      - record: job_namespace_pod:perfbpfd_udp_receive_drops:rate5m
        expr: sum by (job, namespace, pod) (rate(perfbpfd_udp_receive_drops_total{pod!=""}[5m]))
      - record: job_namespace_pod:perfbpfd_cpu_throttle_duration_seconds_sum:rate5m
        expr: sum by (job, namespace, pod) (rate(perfbpfd_cpu_throttle_duration_seconds_sum{pod!=""}[5m]))
      - record: job_namespace_pod:perfbpfd_reclaim_stall_seconds_sum:rate5m
        expr: sum by (job, namespace, pod) (rate(perfbpfd_reclaim_stall_seconds_sum{pod!=""}[5m]))
      - record: job_namespace_pod_le:perfbpfd_fsync_duration_seconds_bucket:rate5m
        expr: sum by (job, namespace, pod, le) (rate(perfbpfd_fsync_duration_seconds_bucket{pod!=""}[5m]))
      - record: job_namespace_pod:perfbpfd_fsync_duration_seconds:p99_5m
        expr: histogram_quantile(0.99, job_namespace_pod_le:perfbpfd_fsync_duration_seconds_bucket:rate5m)
      - record: job_namespace_pod_le:perfbpfd_runqueue_wait_seconds_bucket:rate5m
        expr: sum by (job, namespace, pod, le) (rate(perfbpfd_runqueue_wait_seconds_bucket{pod!=""}[5m]))
      - record: job_namespace_pod:perfbpfd_runqueue_wait_seconds:p99_5m
        expr: histogram_quantile(0.99, job_namespace_pod_le:perfbpfd_runqueue_wait_seconds_bucket:rate5m)
      - record: job_namespace_pod_le:perfbpfd_tcp_accept_wait_seconds_bucket:rate5m
        expr: sum by (job, namespace, pod, le) (rate(perfbpfd_tcp_accept_wait_seconds_bucket{pod!=""}[5m]))
      - record: job_namespace_pod:perfbpfd_tcp_accept_wait_seconds:p99_5m
        expr: histogram_quantile(0.99, job_namespace_pod_le:perfbpfd_tcp_accept_wait_seconds_bucket:rate5m)
