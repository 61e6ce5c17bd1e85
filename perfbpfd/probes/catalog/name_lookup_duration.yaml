probes:
  name_lookup_duration:
    help: Time of each call of getaddrinfo in the system's shared glibc or musl, by result and unit
    uprobe: libc:getaddrinfo
    labels:
      result:
        value: retval.as(int)
        # EAI_NONAME, EAI_NODATA and EAI_AGAIN.
        map: {0: found, -2: not_found, -5: not_found, -3: try_again}
        default: failed
      unit: unit
    latency:
      buckets: [100us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 250ms, 1s, 2.5s, 5s, 10s, 30s]
    expire: 1h
