/* The sizes of writes, by command and by the kind of file. Build it with:
 *
 *     clang -g -O2 -target bpf -D__TARGET_ARCH_x86 -I/usr/include/$(uname -m)-linux-gnu -c file_writes.bpf.c
 *
 * On arm64, write __TARGET_ARCH_arm64.
 */
#include <linux/bpf.h>
#include <linux/ptrace.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

char LICENSE[] SEC("license") = "GPL";

/* Only the fields that are read. Their true offsets are filled in for the kernel that runs the program. */
struct inode {
    unsigned short i_mode;
} __attribute__((preserve_access_index));

struct file {
    struct inode *f_inode;
} __attribute__((preserve_access_index));

/* The top four bits of a file's mode. */
enum kind { KIND_none = 0, KIND_pipe = 1, KIND_device = 2, KIND_disk = 6, KIND_file = 8, KIND_socket = 12 };

struct key {
    char comm[16];
    enum kind kind;
    __u32 slot;
};

struct tally {
    __u64 writes;
    __u64 bytes;
};

/* Smaller writes are left out. */
const volatile __u64 min_size = 0;

struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(max_entries, 10240);
    __type(key, struct key);
    __type(value, struct tally);
} sizes SEC(".maps");

/* Writes that found the map full. */
__u64 dropped;

static __noinline __u32 floor_log2(__u64 number)
{
    __u32 log = 0;

    for (int bits = 32; bits; bits /= 2) {
        if (number >> bits) {
            number >>= bits;
            log += bits;
        }
    }
    return log;
}

SEC("kprobe/vfs_write")
int BPF_KPROBE(on_write, struct file *file, const char *buffer, __u64 size)
{
    struct tally zero = {}, *tally;
    struct key key = {};

    if (size < min_size)
        return 0;
    bpf_get_current_comm(key.comm, sizeof(key.comm));
    key.kind = BPF_CORE_READ(file, f_inode, i_mode) >> 12;
    key.slot = floor_log2(size);

    bpf_map_update_elem(&sizes, &key, &zero, BPF_NOEXIST);
    tally = bpf_map_lookup_elem(&sizes, &key);
    if (!tally) {
        __sync_fetch_and_add(&dropped, 1);
        return 0;
    }
    __sync_fetch_and_add(&tally->writes, 1);
    __sync_fetch_and_add(&tally->bytes, size);
    return 0;
}
