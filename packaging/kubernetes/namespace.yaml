apiVersion: v1
kind: Namespace
metadata:
  name: perfbpfd
  labels:
    # No stricter level of Pod Security allows the host's namespaces, its folders or these capabilities.
    pod-security.kubernetes.io/enforce: privileged
