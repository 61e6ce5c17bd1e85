/* Naming cgroups. The program that first meets a cgroup writes its names to a map, so that they outlive it.
 * The rule for a unit's name is that of unit_of() in language/cgroups.py. */

struct cgroup_names {
    char path[CGROUP_PATH_SIZE];
    char unit[CGROUP_UNIT_SIZE];
    /* See pods.h. */
    u64 pod_at;
};

/* What spell_cgroup() keeps in a scratch block. */
struct cgroup_work {
    struct cgroup_names names;
    /* The address of each level's name, from the cgroup up to the root. */
    u64 parts[CGROUP_DEEPEST];
    /* The kernfs node that has been reached. */
    u64 node;
    /* The last 8 bytes of the path so far. */
    u64 ending;
};
_Static_assert(sizeof(struct cgroup_work) == CGROUP_WORK_SIZE, "the scratch blocks are laid out for another size");

/* A part of a path may begin only where the longest name would still fit. */
enum { LONGEST_NAME = CGROUP_UNIT_SIZE, LAST_PLACE_FOR_A_PART = CGROUP_PATH_SIZE - LONGEST_NAME };

/* Write the path and the unit of the cgroup at work->node. It gives false if they do not fit or cannot be read.
 * `zero` is a 0 that the verifier does not know, for the same use as in SETTLE. */
static __always_inline int spell_cgroup(struct cgroup_work *work, u64 parent_offset, u64 name_offset, u64 zero)
{
    u64 depth, length = 0, only_slices = 1 + zero;

#pragma nounroll
    for (depth = 0;; depth++) {
        u64 node = work->node;

        if (read_kernel(&work->node, 8, node + parent_offset))
            return 0;
        if (!work->node)
            break;
        if (depth >= CGROUP_DEEPEST)
            return 0;
        read_kernel(&work->parts[depth], 8, node + name_offset);
    }
    depth += zero;
    ONCE(work->names.path[0]) = '/';
    ONCE(work->names.unit[0]) = 0;
    ONCE(work->names.pod_at) = 0;
#pragma nounroll
    for (int i = 0; i < CGROUP_DEEPEST && depth; i++) {
        u64 part = work->parts[--depth & (CGROUP_DEEPEST - 1)];

        if (length >= LAST_PLACE_FOR_A_PART)
            return 0;
        char *slash = ELEMENT(work->names.path, length, LAST_PLACE_FOR_A_PART);
        *slash = '/';
        /* The size counts the name's NUL, so it is also the length of the slash and the name. */
        long size = read_kernel_string(slash + 1, LONGEST_NAME, part);
        if (size < 0)
            return 0;
        length += size + zero;
        if (!only_slices)
            continue;
        /* The ending of a short name has the slash in it, so what lies before that cannot pass for a suffix. */
        read_kernel(&work->ending, 8, (u64)slash + (size & (2 * LONGEST_NAME - 1)) - 8);
        u64 ending = work->ending;
        only_slices = ENDS_AS_SLICE(ending) + zero;
        if (ENDS_AS_UNIT(ending))
            read_kernel_string(work->names.unit, CGROUP_UNIT_SIZE, slash[1] == CGROUP_ESCAPE ? part + 1 : part);
    }
    return 1;
}

/* The address of a cgroup's names, which are written down if they are new. It is 0 if that cannot be done.
 * `status` is negative if the node and the id could not be read. */
#define CGROUP_NAMES(kernfs_node, cgroup_id, status, parent_offset, name_offset) ({ \
    word = cgroup_id; \
    void *names_ = map_lookup(MAP(CGROUPS_MAP), &word); \
    struct scratch *block_; \
    if (!names_ && !FAILED(status) && CLAIM(block_)) { \
        struct cgroup_work *work_ = (void *)block_->words; \
        work_->node = kernfs_node; \
        if (spell_cgroup(work_, parent_offset, name_offset, ONCE(A->zero))) \
            map_update(MAP(CGROUPS_MAP), &word, &work_->names, IF_NEW); \
        RELEASE(block_); \
        ATOMIC_ADD(A->cgroups_met, 1); \
        names_ = map_lookup(MAP(CGROUPS_MAP), &word); \
    } \
    (u64)names_; \
})

/* The same for a program that needs only the id. It remembers the latest ids that it has found in the map. */
#define NAME_CGROUP(kernfs_node, cgroup_id, status, parent_offset, name_offset) do { \
    u64 *named_ = &A->named_cgroups[INDEX_OF_HASH(cgroup_id, A->named_cgroups)]; \
    if (UNLIKELY(ONCE(*named_) != (cgroup_id))) \
        if (CGROUP_NAMES(kernfs_node, cgroup_id, status, parent_offset, name_offset)) \
            ONCE(*named_) = (cgroup_id); \
} while (0)
