/* What the tests' objects share. */
#pragma once
#include <linux/bpf.h>
#include <linux/ptrace.h>
#include <stdbool.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

char LICENSE[] SEC("license") = "GPL";

#define MAP(name, kind, key_type, value_type, entries)                                                                 \
    struct {                                                                                                           \
        __uint(type, BPF_MAP_TYPE_##kind);                                                                             \
        __uint(max_entries, entries);                                                                                  \
        __type(key, key_type);                                                                                         \
        __type(value, value_type);                                                                                     \
    } name SEC(".maps")

#define ADD(word, amount) __sync_fetch_and_add(&(word), amount)

/* For a map whose values are 64-bit words. */
static __always_inline void add_to(void *map, const void *key, __u64 amount)
{
    __u64 zero = 0, *value;

    bpf_map_update_elem(map, key, &zero, BPF_NOEXIST);
    value = bpf_map_lookup_elem(map, key);
    if (value)
        ADD(*value, amount);
}
