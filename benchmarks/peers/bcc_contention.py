"""bcc's side of `contention`: bcc_contention.py PROGRAM plain|labelled. Prints the count on SIGUSR1."""

import json
import signal
import sys

from bcc import BPF

TEXT = """
BPF_PERCPU_ARRAY(plain_counts, u64, 1);
BPF_PERCPU_HASH(labelled_counts, u64, u64);

int plain(struct pt_regs *ctx) { plain_counts.increment(0); return 0; }

int labelled(struct pt_regs *ctx)
{
    u64 key = PT_REGS_PARM1(ctx), zero = 0, *count = labelled_counts.lookup_or_try_init(&key, &zero);

    if (count)
        ++*count;
    return 0;
}
"""


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    module = BPF(text=TEXT)
    program, name = sys.argv[1:]
    module.attach_uprobe(name=program, sym="site1", fn_name=name)
    print(json.dumps("attached"))
    signal.sigwait({signal.SIGUSR1})
    print(sum(map(sum, module[f"{name}_counts"].values())))


main()
