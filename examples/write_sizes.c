// Bytes written and the sizes of writes, by process name. Needs no kernel headers.

struct writer {
    char comm[TASK_COMM_LEN];
};

struct bucket {
    char comm[TASK_COMM_LEN];
    u64 slot;
};

BPF_HASH(written, struct writer, u64);
BPF_HISTOGRAM(sizes, struct bucket, 4096);
BPF_ARRAY(largest, u64, 1);

// On vfs_write(file, buf, count, pos).
int on_write(struct pt_regs *ctx)
{
    u64 count = PT_REGS_PARM3(ctx);
    struct writer writer = {};
    struct bucket bucket = {};
    int first = 0;

    bpf_get_current_comm(&writer.comm, sizeof(writer.comm));
    __builtin_memcpy(bucket.comm, writer.comm, sizeof(bucket.comm));
    bucket.slot = bpf_log2l(count);
    written.atomic_increment(writer, count);
    sizes.atomic_increment(bucket);

    u64 *most = largest.lookup(&first);
    if (most && count > *most)
        *most = count;
    return 0;
}
