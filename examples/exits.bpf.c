/* An event for each process that ends, through a ring buffer, and a count by command. Build it with:
 *
 *     clang -g -O2 -target bpf -I/usr/include/$(uname -m)-linux-gnu -c exits.bpf.c
 */
#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

char LICENSE[] SEC("license") = "GPL";

/* Only the fields that are read. Their true offsets are filled in for the kernel that runs the program. */
struct task_struct {
    int pid, tgid, exit_code;
    struct task_struct *real_parent;
} __attribute__((preserve_access_index));

enum ending { ENDING_exited, ENDING_killed };

struct key {
    char comm[16];
    enum ending ending;
};

struct exit {
    __u32 pid, ppid;
    enum ending ending;
    /* The exit status, or the signal. */
    __u8 code;
    char comm[16];
};

/* The compiler describes a struct only if a global uses it. */
const struct exit *unused;

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 1 << 20);
} records SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(max_entries, 10240);
    __type(key, struct key);
    __type(value, __u64);
} processes SEC(".maps");

/* Records that found the ring buffer full. Only the program can know. */
__u64 lost;

SEC("tp_btf/sched_process_exit")
int BPF_PROG(on_exit, struct task_struct *task)
{
    __u8 signal = task->exit_code & 0x7f;
    struct key key = {.ending = signal ? ENDING_killed : ENDING_exited};
    struct exit *record;
    __u64 zero = 0, *count;

    /* Of a process's threads, only the first counts. */
    if (task->pid != task->tgid)
        return 0;
    bpf_get_current_comm(key.comm, sizeof(key.comm));
    bpf_map_update_elem(&processes, &key, &zero, BPF_NOEXIST);
    count = bpf_map_lookup_elem(&processes, &key);
    if (count)
        __sync_fetch_and_add(count, 1);

    record = bpf_ringbuf_reserve(&records, sizeof(*record), 0);
    if (!record) {
        __sync_fetch_and_add(&lost, 1);
        return 0;
    }
    record->pid = task->tgid;
    record->ppid = task->real_parent->tgid;
    record->ending = key.ending;
    record->code = signal ? signal : task->exit_code >> 8;
    __builtin_memcpy(record->comm, key.comm, sizeof(key.comm));
    bpf_ringbuf_submit(record, 0);
    return 0;
}
