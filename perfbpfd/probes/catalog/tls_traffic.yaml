probes:
  tls_traffic:
    help: Plain text that TLS connections have read and written through the system's shared libssl, by direction and unit
    hot: true
    uprobe:
      - libssl:SSL_read
      - libssl:SSL_write
      - libssl:SSL_read_ex if present
      - libssl:SSL_write_ex if present
      - libssl:SSL_write_ex2 if present
      - libssl:SSL_sendfile if present
      - libssl:SSL_read_early_data if present
      - libssl:SSL_write_early_data if present
      # The BIO interface: its write, then its read. SSL_stateless marks OpenSSL from 1.1.1. Older versions and the
      # forks have another table, whose functions call SSL_write and SSL_read.
      - libssl:BIO_f_ssl()[2] if SSL_stateless is present
      - libssl:BIO_f_ssl()[4] if SSL_stateless is present
    # Some of these hand their connection on to another of them.
    outermost: {per: arg0}
    filter: retval.as(int) > 0
    labels:
      direction:
        value: function
        map: {SSL_read: read, SSL_read_ex: read, SSL_read_early_data: read, "BIO_f_ssl()[4]": read}
        default: write
      unit: unit
    sum:
      # Three return the count. The others leave it where their last argument points.
      value: >-
        retval.as(int) if function == SSL_read else retval.as(int) if function == SSL_write
        else retval.as(int) if function == SSL_sendfile
        else exit(arg4.as(u64 *)[0]) if function == SSL_write_ex2 else exit(arg3.as(u64 *)[0])
      unit: bytes
