/* One program for each kind of section that needs a kernel of its own. Each counts only the workload's hits. */
#include "common.h"

#ifdef __TARGET_ARCH_x86
#define WRAPPER "__x64_sys_"
#else
#define WRAPPER "__arm64_sys_"
#endif
#define GETPPID WRAPPER "getppid"
#define SIGWINCH 28

enum hook {
    IN_kprobe, IN_kretprobe, IN_ksyscall, IN_perf_form, IN_tracepoint, IN_raw_tp, IN_tp_btf, IN_fentry, IN_fexit,
    IN_module, IN_xdp, IN_lsm,
};

MAP(hits, HASH, enum hook, __u64, 16);

static __noinline int count(enum hook hook)
{
    char comm[16];

    bpf_get_current_comm(comm, sizeof(comm));
    if (*(__u64 *)comm == *(__u64 *)"section")
        add_to(&hits, &hook, 1);
    return 0;
}

struct sk_buff {
    unsigned short protocol;
} __attribute__((preserve_access_index));

#define OUR_PROTOCOL __builtin_bswap16(0x88b5)

SEC("kprobe/" GETPPID) int on_kprobe(void *ctx) { return count(IN_kprobe); }
SEC("kretprobe/" GETPPID) int on_kretprobe(void *ctx) { return count(IN_kretprobe); }
SEC("ksyscall/getppid") int on_ksyscall(void *ctx) { return count(IN_ksyscall); }
SEC("parent=" GETPPID) int on_perf_form(void *ctx) { return count(IN_perf_form); }
SEC("tp/syscalls/sys_enter_getppid") int on_tracepoint(void *ctx) { return count(IN_tracepoint); }
SEC("raw_tp/signal_generate") int BPF_PROG(on_raw_tp, int sent) { return sent == SIGWINCH && count(IN_raw_tp); }
SEC("tp_btf/signal_generate") int BPF_PROG(on_tp_btf, int sent) { return sent == SIGWINCH && count(IN_tp_btf); }
SEC("fentry/" WRAPPER "kill") int on_fentry(void *ctx) { return count(IN_fentry); }
SEC("fexit/" WRAPPER "kill") int on_fexit(void *ctx) { return count(IN_fexit); }
SEC("lsm/task_kill") int on_lsm(void *ctx) { return count(IN_lsm); }

SEC("?kprobe/dummy_xmit")
int BPF_KPROBE(on_module, struct sk_buff *skb)
{
    return BPF_CORE_READ(skb, protocol) == OUR_PROTOCOL ? count(IN_module) : 0;
}

SEC("xdp/lo")
int on_xdp(struct xdp_md *packet)
{
    unsigned short *words = (void *)(long)packet->data;
    enum hook hook = IN_xdp;

    if ((void *)(words + 7) <= (void *)(long)packet->data_end && words[6] == OUR_PROTOCOL)
        add_to(&hits, &hook, 1);
    return XDP_PASS;
}
