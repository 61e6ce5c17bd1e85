"""bcc's side of `hits`: bcc_hits.py CASE:FUNCTION...

Attaches each case in turn and says so; on SIGUSR1 prints its hits and series, and goes on to the next.
"""

import json
import signal
import sys

from bcc import BPF

# Per-CPU tables, which need no atomic add, are bcc's cheapest exact count.
TEXT = r"""
struct name { char comm[16]; };
BPF_PERCPU_ARRAY(plain_counts, u64, 1);
BPF_PERCPU_ARRAY(filtered_counts, u64, 1);
BPF_PERCPU_ARRAY(timed_counts, u64, 65);
BPF_PERCPU_HASH(by_pid_counts, u32, u64);
BPF_PERCPU_HASH(by_comm_counts, struct name, u64);
BPF_PERCPU_HASH(by_key_counts, u64, u64);
BPF_HASH(starts, u32, u64);

int plain(struct pt_regs *ctx) { plain_counts.increment(0); return 0; }

/* increment() adds no new key to a per-CPU hash. */
int by_pid(struct pt_regs *ctx)
{
    u32 pid = bpf_get_current_pid_tgid() >> 32;
    u64 zero = 0, *count = by_pid_counts.lookup_or_try_init(&pid, &zero);

    if (count)
        ++*count;
    return 0;
}

int by_key(struct pt_regs *ctx)
{
    u64 key = PT_REGS_PARM1(ctx), zero = 0, *count = by_key_counts.lookup_or_try_init(&key, &zero);

    if (count)
        ++*count;
    return 0;
}

int by_comm(struct pt_regs *ctx)
{
    struct name name = {};

    bpf_get_current_comm(&name, sizeof(name));
    u64 zero = 0, *count = by_comm_counts.lookup_or_try_init(&name, &zero);

    if (count)
        ++*count;
    return 0;
}

int filtered(struct pt_regs *ctx)
{
    char comm[16], wanted[] = "syscalls";

    if ((u32)bpf_get_current_uid_gid() != 0 || bpf_get_current_pid_tgid() >> 32 == 1)
        return 0;
    bpf_get_current_comm(comm, sizeof(comm));
#pragma unroll
    for (int i = 0; i < sizeof(wanted); i++)
        if (comm[i] != wanted[i])
            return 0;
    filtered_counts.increment(0);
    return 0;
}

int timed(struct pt_regs *ctx)
{
    u32 tid = bpf_get_current_pid_tgid();
    u64 now = bpf_ktime_get_ns();

    starts.update(&tid, &now);
    return 0;
}

int timed_return(struct pt_regs *ctx)
{
    u32 tid = bpf_get_current_pid_tgid();
    u64 *since = starts.lookup(&tid);

    if (since) {
        timed_counts.increment(bpf_log2l(bpf_ktime_get_ns() - *since));
        starts.delete(&tid);
    }
    return 0;
}
"""


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    module = BPF(text=TEXT)
    for case, function in (argument.split(":") for argument in sys.argv[1:]):
        module.attach_kprobe(event=function, fn_name=case)
        if case == "timed":
            module.attach_kretprobe(event=function, fn_name="timed_return")
        print(json.dumps("attached"))
        signal.sigwait({signal.SIGUSR1})
        module.detach_kprobe(event=function)
        if case == "timed":
            module.detach_kretprobe(event=function)
        counts = [sum(by_cpu) for by_cpu in module[f"{case}_counts"].values()]
        print(json.dumps([sum(counts), 1 if case == "timed" else len(counts)]))


main()
