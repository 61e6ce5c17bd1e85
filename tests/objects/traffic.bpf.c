/* Two tc programs. They count the test's frames by direction, and drop those that begin with its initial. */
#include "common.h"

#include <linux/if_ether.h>
#include <linux/pkt_cls.h>

#define OUR_PROTOCOL __builtin_bswap16(0x88b6)

enum direction { ON_ingress, ON_egress };

MAP(frames, HASH, enum direction, __u64, 2);

static __always_inline int judge(struct __sk_buff *frame, enum direction direction, char initial)
{
    char first = 0;

    if (frame->protocol != OUR_PROTOCOL)
        return TC_ACT_UNSPEC;
    add_to(&frames, &direction, 1);
    bpf_skb_load_bytes(frame, ETH_HLEN, &first, sizeof(first));
    return first == initial ? TC_ACT_SHOT : TC_ACT_UNSPEC;
}

SEC("tc") int on_ingress(struct __sk_buff *frame) { return judge(frame, ON_ingress, 'i'); }
SEC("classifier") int on_egress(struct __sk_buff *frame) { return judge(frame, ON_egress, 'e'); }
