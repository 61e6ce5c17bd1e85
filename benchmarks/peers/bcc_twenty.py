"""bcc's side of twenty.py: bcc_twenty.py PROGRAM. It serves nothing, and prints each probe's count on SIGUSR1."""

import json
import signal
import sys

from bcc import BPF

PROBES = 20
KEY = "struct key { char comm[16]; u64 number; };"
COUNT = """
BPF_HASH(counts{n}, struct key, u64, 1024);
int site{n}(struct pt_regs *ctx)
{{
    struct key key = {{ .number = PT_REGS_PARM1(ctx) + {n} + 1 }};

    bpf_get_current_comm(&key.comm, sizeof(key.comm));
    counts{n}.atomic_increment(key);
    return 0;
}}
"""
HISTOGRAM = """
BPF_HISTOGRAM(counts{n});
int site{n}(struct pt_regs *ctx) {{ counts{n}.atomic_increment(bpf_log2l(PT_REGS_PARM1(ctx) + {n} + 1)); return 0; }}
"""


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    module = BPF(text=KEY + "".join((HISTOGRAM if n % 2 else COUNT).format(n=n) for n in range(PROBES)))
    for n in range(PROBES):
        module.attach_uprobe(name=sys.argv[1], sym=f"site{n}", fn_name=f"site{n}")
    print(json.dumps("attached"))
    signal.sigwait({signal.SIGUSR1})
    print(json.dumps([sum(count.value for count in module[f"counts{n}"].values()) for n in range(PROBES)]))


main()
