"""What perfbpfd costs, beside bpftrace and bcc. docs/performance.md has the method and the results."""
