apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: perfbpfd
  labels: {app.kubernetes.io/name: perfbpfd}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: perfbpfd}
  template:
    metadata:
      labels: {app.kubernetes.io/name: perfbpfd}
    spec:
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists}]
      # Names come from the kubelet's folders, so it never talks to the API server.
      automountServiceAccountToken: false
      enableServiceLinks: false
      # BPF programs know processes by the host's ids. Uprobes and user stacks find binaries through them.
      hostPID: true
      # ifname() names the host's interfaces. The endpoint is therefore on the node's addresses.
      hostNetwork: true
      # The kernel takes up to 130 ms to close each kprobe.
      terminationGracePeriodSeconds: 120
      containers:
        - name: perfbpfd
          image: perfbpfd
          args:
            - run
            - --config=/etc/perfbpfd
            - --web.config.file=/etc/perfbpfd-web/web.yml
            - --watch-config
            - --listen=:19435
            - --cache-dir=/tmp/cache
          ports:
            - {name: metrics, containerPort: 19435}
          securityContext:
            # Kubernetes gives capabilities to no other user.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            # The runtime's profile forbids looking into other processes, and so into containers' binaries.
            appArmorProfile: {type: Unconfined}
            capabilities:
              drop: [ALL]
              add:
                - SYS_ADMIN  # perf_event_open and bpf
                - PERFMON  # CRI-O's seccomp profile allows perf_event_open only with this, from 1.31 to 1.35.0
                - SYSLOG  # the addresses in /proc/kallsyms, for stacks and ksym()
                - IPC_LOCK  # rings are locked memory, and a pod cannot raise its limit for that
                - SYS_PTRACE  # /proc/PID/root and /proc/PID/maps, for uprobes and user stacks
                - DAC_READ_SEARCH  # binaries that only their own user may read, for the same
          resources:
            # The limit also covers the kernel's maps and rings, and the compiler while it runs.
            requests: {cpu: 20m, memory: 128Mi}
            limits: {memory: 768Mi}
          # These need no password. With TLS, add `scheme: HTTPS`. With client certificates, use tcpSocket.
          startupProbe:
            # Not /-/ready: a pod in which no probe can run must stay up, to say why.
            httpGet: {path: /-/healthy, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /-/ready, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            # A restart starts all counters afresh, so it is patient.
            httpGet: {path: /-/healthy, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          volumeMounts:
            - {name: config, mountPath: /etc/perfbpfd, readOnly: true}
            - {name: web, mountPath: /etc/perfbpfd-web, readOnly: true}
            - {name: run, mountPath: /run/perfbpfd}
            - {name: tmp, mountPath: /tmp}
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            - {name: container-logs, mountPath: /var/log/containers, readOnly: true}
            - {name: cgroups, mountPath: /host/cgroup, readOnly: true}
            - {name: tracing, mountPath: /sys/kernel/tracing, readOnly: true}
            - {name: modules, mountPath: /usr/lib/modules, readOnly: true}
      volumes:
        - name: config
          configMap: {name: perfbpfd}
        # The password, since metrics name every pod. No pod starts until you make this: see docs/kubernetes.md.
        - name: web
          secret: {secretName: perfbpfd-web, defaultMode: 0400}
        # The control socket, for `kubectl exec POD -- perfbpfd status`.
        - name: run
          emptyDir: {}
        # The compiler's files, and the cache of compiled probes.
        - name: tmp
          emptyDir: {}
        # The names of pods, and of containers. It reads only the names of files in these two.
        - name: pod-logs
          hostPath: {path: /var/log/pods, type: Directory}
        - name: container-logs
          hostPath: {path: /var/log/containers, type: Directory}
        # The host's cgroups, to tell which have gone and for `only`. The pod's own mount shows only its own.
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        # The formats of tracepoints and system calls.
        - name: tracing
          hostPath: {path: /sys/kernel/tracing, type: Directory}
        # The list of installed modules, so that a probe can wait for its own.
        - name: modules
          hostPath: {path: /lib/modules}
