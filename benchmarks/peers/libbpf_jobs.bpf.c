/* The jobs of benchmarks/jobs.py, written plainly for libbpf: totals in hash maps, with atomic adds.
 * The programs of a job begin with its name and two underscores. All of them count in the map `counts`. */
#include <linux/bpf.h>
#include <linux/ptrace.h>
#include <stdbool.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

#ifdef __TARGET_ARCH_arm64
#define GETPPID "__arm64_sys_getppid"
#else
#define GETPPID "__x64_sys_getppid"
#endif

enum { MOST_ENTRIES = 10240, STACK_DEPTH = 127, SHORTEST_BLOCKING_NS = 1000000 };

/* Of the kernel's structs, only what is read. libbpf finds the offsets. */
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct kernfs_node { __u64 id; };
struct cgroup { struct kernfs_node *kn; };
struct css_set { struct cgroup *dfl_cgrp; };
struct task_struct { unsigned int __state; int pid; void *mm; struct css_set *cgroups; };
#pragma clang attribute pop

struct key { __u64 first, second, bucket; };

struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(max_entries, MOST_ENTRIES);
    __type(key, struct key);
    __type(value, __u64);
} counts SEC(".maps"), sums SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(max_entries, MOST_ENTRIES);
    __type(key, __u32);
    __type(value, __u64);
} starts SEC(".maps"), preemptions SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_STACK_TRACE);
    __uint(max_entries, MOST_ENTRIES);
    __uint(key_size, sizeof(__u32));
    __uint(value_size, STACK_DEPTH * sizeof(__u64));
} stacks SEC(".maps");

static __always_inline int add(void *map, struct key key, __u64 amount)
{
    __u64 zero = 0, *total = bpf_map_lookup_elem(map, &key);

    if (!total) {
        bpf_map_update_elem(map, &key, &zero, BPF_NOEXIST);
        total = bpf_map_lookup_elem(map, &key);
    }
    if (total)
        __sync_fetch_and_add(total, amount);
    return 0;
}

static __always_inline __u64 log2_of(__u64 value)
{
    __u64 result = 0;

#pragma unroll
    for (int bits = 32; bits; bits /= 2) {
        __u64 shift = (value >> bits != 0) * bits;

        value >>= shift;
        result += shift;
    }
    return result;
}

/* A histogram for Prometheus has a sum beside its buckets. */
static __always_inline void observe(struct key key, __u64 latency)
{
    add(&sums, key, latency);
    key.bucket = log2_of(latency);
    add(&counts, key, 1);
}

static __always_inline int begin(void *map, __u32 thread)
{
    __u64 now = bpf_ktime_get_ns();

    bpf_map_update_elem(map, &thread, &now, BPF_ANY);
    return 0;
}

/* The time since the thread's start, or 0 if it has none. */
static __always_inline __u64 end(void *map, __u32 thread)
{
    __u64 *since = bpf_map_lookup_elem(map, &thread);

    if (!since)
        return 0;
    __u64 latency = bpf_ktime_get_ns() - *since;

    bpf_map_delete_elem(map, &thread);
    return latency;
}

static __always_inline int begin_call(void)
{
    return begin(&starts, bpf_get_current_pid_tgid());
}

static __always_inline int end_call(void)
{
    __u64 latency = end(&starts, bpf_get_current_pid_tgid());

    if (latency)
        observe((struct key){}, latency);
    return 0;
}

SEC("tp/syscalls/sys_enter_fsync") int bystander__entry(void *ctx) { return begin_call(); }
SEC("tp/syscalls/sys_exit_fsync") int bystander__return(void *ctx) { return end_call(); }

SEC("tp/syscalls/sys_enter_getppid") int syscall_counted__entry(void *ctx) { return add(&counts, (struct key){}, 1); }

SEC("tp/syscalls/sys_enter_getppid") int syscall_timed__entry(void *ctx) { return begin_call(); }
SEC("tp/syscalls/sys_exit_getppid") int syscall_timed__return(void *ctx) { return end_call(); }

SEC("kprobe/" GETPPID) int timed__entry(void *ctx) { return begin_call(); }
SEC("kretprobe/" GETPPID) int timed__return(void *ctx) { return end_call(); }

SEC("kprobe/" GETPPID) int counted__entry(void *ctx) { return add(&counts, (struct key){}, 1); }

SEC("kprobe/" GETPPID) int by_comm__entry(void *ctx)
{
    struct key key = {};

    bpf_get_current_comm(&key, 16);
    return add(&counts, key, 1);
}

SEC("kprobe/find_task_by_vpid") int BPF_KPROBE(by_key__entry, int pid)
{
    return add(&counts, (struct key){ pid }, 1);
}

SEC("kprobe/" GETPPID) int filtered__entry(void *ctx)
{
    char comm[16];

    if ((__u32)bpf_get_current_uid_gid() != 0 || bpf_get_current_pid_tgid() >> 32 == 1)
        return 0;
    bpf_get_current_comm(comm, sizeof(comm));
    return bpf_strncmp(comm, sizeof(comm), "syscalls") ? 0 : add(&counts, (struct key){}, 1);
}

static __always_inline __u64 cgroup_of(struct task_struct *task)
{
    return task->cgroups->dfl_cgrp->kn->id;
}

SEC("tp_btf/sched_wakeup") int BPF_PROG(waits__wakeup, struct task_struct *task)
{
    return begin(&starts, task->pid);
}

SEC("tp_btf/sched_wakeup_new") int BPF_PROG(waits__new, struct task_struct *task)
{
    return begin(&starts, task->pid);
}

SEC("tp_btf/sched_switch") int BPF_PROG(waits__switch, bool preempt, struct task_struct *prev, struct task_struct *next)
{
    __u64 latency;

    if (prev->pid && (preempt || !prev->__state))
        begin(&preemptions, prev->pid);
    if ((latency = end(&starts, next->pid)))
        observe((struct key){ cgroup_of(next) }, latency);
    else if ((latency = end(&preemptions, next->pid)))
        observe((struct key){ cgroup_of(next), 1 }, latency);
    return 0;
}

SEC("tp_btf/sched_switch") int BPF_PROG(off_cpu__switch, bool preempt, struct task_struct *prev)
{
    return !preempt && prev->__state && prev->mm ? begin(&starts, prev->pid) : 0;
}

SEC("kprobe/finish_task_switch.isra.0") int off_cpu__back(void *ctx)
{
    __u64 latency = end(&starts, bpf_get_current_pid_tgid());

    if (latency >= SHORTEST_BLOCKING_NS) {
        __u64 kernel = bpf_get_stackid(ctx, &stacks, 0), user = bpf_get_stackid(ctx, &stacks, BPF_F_USER_STACK);

        observe((struct key){ bpf_get_current_cgroup_id(), kernel << 32 | (__u32)user }, latency);
    }
    return 0;
}

char LICENSE[] SEC("license") = "GPL";
