/* The names of a cgroup's pod, for filters. language/pods.py describes the map that they are in. */

/* What `pod_at` in struct cgroup_names is, unless it is the place of a UID in the path. */
enum { POD_NOT_SOUGHT, IN_NO_POD };

/* 1 for 0, and 0 for any other small number. The compiler must not make a branch of it. */
#define IS_NOUGHT(number) ({ \
    u64 below_ = (u64)(number) - 1; \
    OPAQUE(below_); \
    below_ >> 63; \
})

/* A bit for each character from '0' on, which is set for the hexadecimal digits. */
#define HEX_DIGITS (0x3ffULL | 0x3fULL << ('a' - '0'))

/* Where in a path the last "pod" ends that has eight hexadecimal digits after it. Every path that decoders/owner.py
 * takes for a pod's has one. There is no branch, so the verifier walks the loop once. */
static __always_inline u64 find_pod(u8 *path)
{
    /* The last three bytes, and a bit for each byte so far: whether "pod" ended there, and whether it was a digit. */
    u64 recent = 0, ends = 0, digits = 0, is_inside = 1, found = IN_NO_POD;

#pragma nounroll
    for (u64 at = 0; at < CGROUP_PATH_SIZE; at++) {
        OPAQUE(at);
        u64 byte = path[at], from_zero = (byte - '0') & 0xff;

        is_inside &= ~IS_NOUGHT(byte);
        recent = (recent << 8 | byte) & 0xffffff;
        ends = ends << 1 | IS_NOUGHT(recent ^ ('p' << 16 | 'o' << 8 | 'd'));
        digits = digits << 1 | (HEX_DIGITS >> (from_zero & 63) & IS_NOUGHT(from_zero >> 6));
        u64 all_ones_if_found = -(is_inside & ends >> 8 & IS_NOUGHT(~digits & 0xff));
        OPAQUE(all_ones_if_found);
        found ^= (found ^ (at - 7)) & all_ones_if_found;
    }
    return found;
}

/* The address of the text at `offset` in the names of a cgroup's pod. Outside a pod, that text is empty.
 * If the names are not known yet, it is empty too, and `status` becomes UNNAMED. */
#define POD_TEXT(cgroup, offset, status) ({ \
    struct cgroup_names *cgroup_ = (void *)(cgroup); \
    u64 text_ = PLAIN(&A->zero); \
    status = UNNAMED; \
    if (cgroup_) { \
        if (ONCE(cgroup_->pod_at) == POD_NOT_SOUGHT) \
            ONCE(cgroup_->pod_at) = find_pod((u8 *)cgroup_->path); \
        u64 at_ = ONCE(cgroup_->pod_at); \
        void *pod_; \
        if (at_ == IN_NO_POD) { \
            status = 0; \
        } else if ((pod_ = map_lookup(MAP(PODS_MAP), ELEMENT(cgroup_->path, at_, CGROUP_PATH_SIZE)))) { \
            text_ = PLAIN(pod_) + (offset); \
            status = 0; \
        } \
    } \
    status = SETTLE(status); \
    SETTLE(text_); \
})
