probes:
  signals:
    program:
      file: signals.c
      attach:
        tracepoint__syscalls__sys_enter_kill: {tracepoint: "syscalls:sys_enter_kill"}
      metrics:
        sent:
          map: by_signal
          labels: {signal: signal(key)}
          help: Calls of kill(2)
      events: [kills]
