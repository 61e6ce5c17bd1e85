apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: perfbpfd
  # Add the labels that your Prometheus's podMonitorSelector asks for.
  labels: {app.kubernetes.io/name: perfbpfd}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: perfbpfd}
  # The rules and the dashboard use classic buckets, even where Prometheus takes native ones.
  scrapeClassicHistograms: true
  podMetricsEndpoints:
    - port: metrics
      basicAuth:
        username: {name: perfbpfd-web, key: username}
        password: {name: perfbpfd-web, key: password}
      # namespace, pod and container are those of the pod that was measured, not of perfbpfd's own.
      honorLabels: true
      relabelings:
        # Series that name no pod would otherwise get perfbpfd's.
        - {action: labeldrop, regex: namespace|pod|container}
        # The alerts know the job by this name, and the dashboard a host by its instance.
        - {action: replace, targetLabel: job, replacement: perfbpfd}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
