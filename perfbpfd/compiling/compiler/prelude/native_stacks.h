/* Walking or copying the running task's user stack. */

/* The members from `utask` on are 0 in a kernel without uprobes. */
struct task_offsets {
    u64 mm, start_stack, end_code, exec_vm, thread_pointer, utask, return_instances, stack, orig_ret_vaddr, next;
};

#define LOW_BITS(number, bits) ((number) & ((1ULL << (bits)) - 1))
/* Choose without a branch, each of which would multiply the verifier's work in a loop. `condition` is small. */
#define IF_ZERO(condition, then, otherwise) ({ \
    u64 mask_ = ALL_ONES_IF_ZERO(condition); \
    OPAQUE(mask_); \
    ((then) & mask_) | ((otherwise) & ~mask_); \
})

/* The variables of the loops below. They stay in the block, where the verifier does not follow their values. */
struct stack_work {
    volatile u64 after, stack_pointer, frame_pointer, link, rules_met, window, wanted, done, end;
};
_Static_assert(sizeof(struct stack_work) == 8 * STACK_WORK_WORDS, "blocks are laid out for another size");

/* How much lies above `base`. The first thread's frames end at start_stack, and another's at its own data. */
static __always_inline u64 stack_size(u64 base, struct task_offsets at)
{
    u64 word, mm = PLAIN_AT(task_address() + at.mm);
    u64 of_first = PLAIN_AT(mm + at.start_stack) - base, of_other = PLAIN_AT(task_address() + at.thread_pointer) - base;
    u64 size = of_first < of_other ? of_first : of_other;

    return size < MOST_STACK_BYTES ? size & ~7ULL : MOST_STACK_BYTES;
}

/* Copy page by page. One that the task has never touched cannot be read, and is left as zeros. `end` becomes that of
 * the last page that could be read. */
static __always_inline void copy_stack(char *to, struct stack_work *work, u64 base)
{
    work->done = work->end = 0;
#pragma nounroll
    for (int turn = 0; turn <= MOST_STACK_BYTES / STACK_PIECE && work->done < work->wanted; turn++) {
        u64 from = base + work->done, piece = STACK_PIECE - (from & (STACK_PIECE - 1));
        u64 done = work->done;

        AT_MOST(done, MOST_STACK_BYTES);
        u64 has_failed = (u64)read_user(to + done, piece, from) >> 63;

        OPAQUE(has_failed);
        work->done += piece;
        work->end = IF_ZERO(has_failed, work->done, work->end);
    }
}

static __always_inline void copy_returns(u64 *returns, struct task_offsets at)
{
    u64 word, call = at.utask ? PLAIN_AT(task_address() + at.utask) : 0;

    ZERO(returns, 16 * MOST_RETURNS);
    if (call)
        call = PLAIN_AT(call + at.return_instances);
#pragma unroll
    for (int turn = 0; turn < MOST_RETURNS; turn++) {
        if (!call)
            return;
        read_kernel(&returns[2 * turn], 8, call + at.stack);
        read_kernel(&returns[2 * turn + 1], 8, call + at.orig_ret_vaddr);
        call = PLAIN_AT(call + at.next);
    }
}

/* An exec puts the stack at a random place, and a fork keeps that. The end of the code tells programs apart. */
static __always_inline u64 family_of(u64 mm, struct task_offsets at)
{
    u64 word, start_stack = PLAIN_AT(mm + at.start_stack);

    return (start_stack * RULE_MULTIPLIER ^ PLAIN_AT(mm + at.end_code)) * RULE_MULTIPLIER;
}

/* A walk reads the stack through a window, since a read costs much the same for one word as for many. The window is
 * aligned, so it lies within one page. Its copy follows the walk's words in the block. */
enum { WINDOW_BYTES = 512, ROOM_FOR_WALK = 8 * (MOST_WALKED + 1) };

/* The word that is `distance` words below a frame's end, or `otherwise` if the distance is 0. A read that fails gives
 * 0, for which there is no rule. */
static __always_inline u64 saved_word(volatile u64 *to, struct stack_work *at, u64 distance, volatile u64 *otherwise)
{
    char *copy = (char *)to + ROOM_FOR_WALK;
    u64 address = at->stack_pointer - 8 * IF_ZERO(distance, 1, distance);

    if ((address & -WINDOW_BYTES) != at->window)
        read_user(copy, WINDOW_BYTES, at->window = address & -WINDOW_BYTES);
    OPAQUE(address);
    return IF_ZERO(distance, *otherwise, ONCE(copy[address & (WINDOW_BYTES - 8)]));
}

/* Walk up by the rules of stacks/rule_table.py. If that gets to the top, `end` is the size of what it wrote. */
static __always_inline void walk_stack(volatile u64 *to, struct stack_work *at, u64 family)
{
    volatile u64 *rules = (void *)bpf_pseudo_fd(2, RULES_MAP);

    to[0] = at->end = at->rules_met = 0;
    at->window = 1; /* none has this address */
#pragma nounroll
    for (u64 turn = 1; turn <= MOST_WALKED; turn++) {
        OPAQUE(turn);
        volatile u64 *own = ELEMENT(to, turn, MOST_WALKED + 1);
        u64 hash = ((*own = at->after) + family) * RULE_MULTIPLIER;
        u64 entry = rules[hash >> (64 - RULE_INDEX_BITS)], rule = LOW_BITS(entry, RULE_BITS);
        u64 kind = LOW_BITS(rule, RULE_KIND_BITS), sizes = rule >> RULE_KIND_BITS;
        u64 distances = LOW_BITS(sizes >> RULE_SIZE_BITS, 2 * RULE_DISTANCE_BITS);

        if (entry >> RULE_BITS != LOW_BITS(hash >> (64 - RULE_INDEX_BITS - RULE_TAG_BITS), RULE_TAG_BITS) || !kind)
            break;
        to[0] += rule * (at->after * RULE_MULTIPLIER | 1);
        at->rules_met |= rule;
        if (kind == RULE_OUTERMOST) {
            at->end = 8 * (turn + 1);
            break;
        }
        u64 frame = IF_ZERO(kind ^ RULE_FROM_FRAME_POINTER, at->frame_pointer, at->stack_pointer);

        frame += 8 * LOW_BITS(sizes, RULE_SIZE_BITS);
        if ((frame - at->stack_pointer) >> 3 >> (64 - ADDRESS_BITS))
            break;
        *own |= (frame - at->stack_pointer) >> 3 << ADDRESS_BITS;
        at->stack_pointer = frame;
        at->frame_pointer = saved_word(to, at, distances >> RULE_DISTANCE_BITS, &at->frame_pointer);
        at->after = LOW_BITS(saved_word(to, at, LOW_BITS(distances, RULE_DISTANCE_BITS), &at->link), ADDRESS_BITS);
        at->link = 0;
    }
}

/* For the C of interpreters: the place of a function in the cache of those that have been described, and the part of
 * a block's bytes that it may work in. That lies between the walk's words and the end. */
#define DESCRIBED(identity) \
    (((volatile u64 *)bpf_pseudo_fd(2, RULES_MAP))[RULE_DESCRIBED_AT / 8 + ((identity) & (RULE_DESCRIBED_WORDS - 1))])
enum { ROOM_FOR_INTERPRETERS = MOST_STACK_BYTES - ROOM_FOR_WALK };
