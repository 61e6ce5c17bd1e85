// Who sends which signal to whom, as events and as a count by signal.

struct sent {
    u32 sender;
    s32 target;
    s32 signal;
    char comm[TASK_COMM_LEN];
};

BPF_PERF_OUTPUT(kills);
BPF_PERCPU_HASH(by_signal, u32, u64, 128);

TRACEPOINT_PROBE(syscalls, sys_enter_kill)
{
    struct sent sent = {};
    u32 signal = args->sig;
    u64 zero = 0;

    sent.sender = bpf_get_current_pid_tgid() >> 32;
    sent.target = args->pid;
    sent.signal = signal;
    bpf_get_current_comm(&sent.comm, sizeof(sent.comm));
    kills.perf_submit(args, &sent, sizeof(sent));

    u64 *count = by_signal.lookup_or_try_init(&signal, &zero);
    if (count)
        *count += 1;
    return 0;
}
