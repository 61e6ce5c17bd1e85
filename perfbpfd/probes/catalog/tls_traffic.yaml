probes:
  tls_traffic:
    help: Plain text that programs have read and written through OpenSSL, by direction and unit
    hot: true
    uprobe: [libssl:SSL_read, libssl:SSL_write, libssl:SSL_read_ex, libssl:SSL_write_ex]
    filter: retval.as(int) > 0
    labels:
      direction: {value: function, map: {SSL_read: read, SSL_read_ex: read}, default: write}
      unit: unit
    sum:
      # The newer calls return 1, and leave the count where their fourth argument points.
      value: >-
        retval.as(int) if function == SSL_read else retval.as(int) if function == SSL_write
        else exit(arg3.as(u64 *)[0])
      unit: bytes
