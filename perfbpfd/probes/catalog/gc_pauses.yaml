probes:
  gc_pauses:
    help: Time for which a collector of garbage stops a JVM or a Python, by runtime, kind of collection and unit
    # The JVM's own gc__begin misses G1's remark and cleanup. Each pause is an operation of its VM thread, though.
    usdt:
      - /usr/lib/jvm/*/lib/server/libjvm.so:hotspot:vmops__begin if present
      - /usr/lib/jvm/*/jre/lib/*/server/libjvm.so:hotspot:vmops__begin if present
      - /usr/lib64/jvm/*/lib/server/libjvm.so:hotspot:vmops__begin if present
      - /usr/java/*/lib/server/libjvm.so:hotspot:vmops__begin if present
      - /usr/local/*/lib/server/libjvm.so:hotspot:vmops__begin if present
      - /usr/share/*/jdk/lib/server/libjvm.so:hotspot:vmops__begin if present
      - /opt/*/lib/server/libjvm.so:hotspot:vmops__begin if present
      - /opt/*/*/lib/server/libjvm.so:hotspot:vmops__begin if present
      - /usr/bin/python3.[0-9]:python:gc__start if present
      - /usr/bin/python3.[0-9][0-9]:python:gc__start if present
      - /usr/local/bin/python3.[0-9]:python:gc__start if present
      - /usr/local/bin/python3.[0-9][0-9]:python:gc__start if present
      - /usr/lib*/libpython3.*.so.1.0:python:gc__start if present
      - /usr/lib/*-linux-gnu/libpython3.*.so.1.0:python:gc__start if present
      - /usr/local/lib/libpython3.*.so.1.0:python:gc__start if present
    # The JVM's arg0 is the name of the operation. The others, such as thread dumps and handshakes, collect nothing.
    # Python's is a generation, so it needs the cast to pass for an address.
    filter: &is_collection >-
      function == "python:gc__start" || function == "python:gc__done"
      || str(arg0.as(u64)) ~ "G1*" || str(arg0.as(u64)) == CGC_Operation
      || str(arg0.as(u64)) ~ "Parallel*" || str(arg0.as(u64)) ~ "Serial*" || str(arg0.as(u64)) ~ "GenCollect*"
      || str(arg0.as(u64)) ~ "ZMarkStart*" || str(arg0.as(u64)) ~ "ZMarkEnd*" || str(arg0.as(u64)) ~ "ZRelocateStart*"
      || str(arg0.as(u64)) == XMarkStart || str(arg0.as(u64)) == XMarkEnd || str(arg0.as(u64)) == XRelocateStart
      || str(arg0.as(u64)) == ZOperation || str(arg0.as(u64)) ~ "Shenandoah*" || str(arg0.as(u64)) ~ "CMS_*"
      || str(arg0.as(u64)) ~ "CollectFor*"
    labels:
      runtime: '"python" if function == "python:gc__start" else "jvm"'
      collection:
        value: >-
          str(arg0.as(u64)) if function == "hotspot:vmops__begin"
          else "generation0" if arg0 == 0 else "generation1" if arg0 == 1 else "generation2"
        size: 47
      unit: unit
    latency:
      until:
        usdt:
          - /usr/lib/jvm/*/lib/server/libjvm.so:hotspot:vmops__end if present
          - /usr/lib/jvm/*/jre/lib/*/server/libjvm.so:hotspot:vmops__end if present
          - /usr/lib64/jvm/*/lib/server/libjvm.so:hotspot:vmops__end if present
          - /usr/java/*/lib/server/libjvm.so:hotspot:vmops__end if present
          - /usr/local/*/lib/server/libjvm.so:hotspot:vmops__end if present
          - /usr/share/*/jdk/lib/server/libjvm.so:hotspot:vmops__end if present
          - /opt/*/lib/server/libjvm.so:hotspot:vmops__end if present
          - /opt/*/*/lib/server/libjvm.so:hotspot:vmops__end if present
          - /usr/bin/python3.[0-9]:python:gc__done if present
          - /usr/bin/python3.[0-9][0-9]:python:gc__done if present
          - /usr/local/bin/python3.[0-9]:python:gc__done if present
          - /usr/local/bin/python3.[0-9][0-9]:python:gc__done if present
          - /usr/lib*/libpython3.*.so.1.0:python:gc__done if present
          - /usr/lib/*-linux-gnu/libpython3.*.so.1.0:python:gc__done if present
          - /usr/local/lib/libpython3.*.so.1.0:python:gc__done if present
        when: *is_collection
      buckets: [100us, 1ms, 2.5ms, 10ms, 25ms, 100ms, 250ms, 1s, 2.5s, 10s]
      timeout: 1h
    expire: 1h
