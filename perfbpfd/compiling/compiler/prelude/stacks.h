/* Sending the running task's user stack to the unwinder. stacks/record.py describes the record. */

/* Exactly one in each run of `every` hits is taken. Its place in the run varies, or a program that goes round a loop
 * might always be sampled at the same point. */
#define IS_SAMPLED(every) ({ \
    u64 turn_ = FETCH_AND_ADD(A->sample_turn, 1), mixed_ = (turn_ / (every) + 1) * 0x9e3779b97f4a7c15ULL; \
    mixed_ = (mixed_ ^ mixed_ >> 29) * 0xbf58476d1ce4e5b9ULL; \
    turn_ % (every) == (mixed_ >> 32) % (every); \
})

/* The members from `utask` on are 0 in a kernel without uprobes. */
struct task_offsets {
    u64 mm, start_stack, end_code, thread_pointer, utask, return_instances, stack, orig_ret_vaddr, next;
};

/* Preempted programs may hold many. */
enum { TRIES_FOR_A_STACK_BLOCK = 32 };

#define LOW_BITS(number, bits) ((number) & ((1ULL << (bits)) - 1))
#define ADDRESS_BITS 48
/* Choose without a branch, each of which would multiply the verifier's work in a loop. `condition` is small. */
#define IF_ZERO(condition, then, otherwise) ({ \
    u64 mask_ = ALL_ONES_IF_ZERO(condition); \
    OPAQUE(mask_); \
    ((then) & mask_) | ((otherwise) & ~mask_); \
})

/* The variables of the loops below. They stay in the block, where the verifier does not follow their values. */
struct stack_work {
    volatile u64 after, stack_pointer, frame_pointer, link, wanted, done, end;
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
        u64 has_failed = (u64)read_user(to + (work->done & (MOST_STACK_BYTES - 1)), piece, from) >> 63;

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

/* Walk up by the rules of stacks/rule_table.py. If that gets to the top, `end` is the size of what it wrote. */
static __always_inline void walk_stack(volatile u64 *to, struct stack_work *at, u64 family)
{
    volatile u64 *rules = (void *)bpf_pseudo_fd(2, RULES_MAP);
    u64 word;

    to[0] = at->end = 0;
#pragma nounroll
    for (u64 turn = 1; turn <= MOST_WALKED; turn++) {
        OPAQUE(turn);
        u64 hash = ((*ELEMENT(to, turn, MOST_WALKED + 1) = at->after) + family) * RULE_MULTIPLIER;
        u64 entry = rules[hash >> (64 - RULE_INDEX_BITS)], rule = LOW_BITS(entry, RULE_BITS);
        u64 kind = LOW_BITS(rule, RULE_KIND_BITS), sizes = rule >> RULE_KIND_BITS, distances = sizes >> RULE_SIZE_BITS;

        if (entry >> RULE_BITS != LOW_BITS(hash >> (64 - RULE_INDEX_BITS - RULE_TAG_BITS), RULE_TAG_BITS) || !kind)
            break;
        to[0] = to[0] * RULE_MULTIPLIER + rule;
        if (kind == RULE_OUTERMOST) {
            at->end = 8 * (turn + 1);
            break;
        }
        u64 frame = IF_ZERO(kind ^ RULE_FROM_FRAME_POINTER, at->frame_pointer, at->stack_pointer);

        frame += 8 * LOW_BITS(sizes, RULE_SIZE_BITS);
        if (frame < at->stack_pointer)
            break;
        at->stack_pointer = frame;
        /* A read that fails gives 0, for which there is no rule. */
        read_user(&word, 8, frame - 8 * (distances >> RULE_DISTANCE_BITS));
        at->frame_pointer = IF_ZERO(distances >> RULE_DISTANCE_BITS, at->frame_pointer, word);
        read_user(&word, 8, at->stack_pointer - 8 * LOW_BITS(distances, RULE_DISTANCE_BITS));
        at->after = LOW_BITS(IF_ZERO(LOW_BITS(distances, RULE_DISTANCE_BITS), at->link, word), ADDRESS_BITS);
        at->link = 0;
    }
}

/* Fill in a block's stack, once it has the registers. The arguments that end in `_at` are positions among those. */
#define TAKE_STACK(block, offsets, is_bystander, ip_at, sp_at, fp_at, link_at) do { \
    volatile struct stack_head *its_ = &(block)->head; \
    u64 mm_ = PLAIN_AT(task_address() + (offsets).mm); \
    its_->base = its_->size = 0; \
    if (!mm_ || (is_bystander) || !its_->registers[ip_at]) \
        break; \
    its_->base = (its_->registers[sp_at] - RED_ZONE) & ~7ULL; \
    its_->family = family_of(mm_, offsets); \
    its_->stopped_at = 0; \
    struct stack_work *work_ = (void *)(block)->work; \
    work_->after = its_->registers[ip_at] + 1 - its_->has_returned; \
    work_->stack_pointer = its_->registers[sp_at]; \
    work_->frame_pointer = its_->registers[fp_at]; \
    work_->link = (link_at) < 0 ? 0 : its_->registers[(link_at) < 0 ? 0 : (link_at)]; \
    walk_stack((block)->bytes, work_, its_->family); \
    if ((its_->size = work_->end)) \
        break; \
    its_->stopped_at = work_->after ?: 1; \
    work_->wanted = stack_size(its_->base, offsets); \
    copy_stack((char *)(block)->bytes, work_, its_->base); \
    its_->size = work_->end < work_->wanted ? work_->end : work_->wanted; \
    copy_returns((block)->head.returns, offsets); \
} while (0)

/* `key_at` is the address of the key, or 0. The last arguments are TAKE_STACK's.
 * It gives a negative status if the record found no room. */
#define SEND_USER_STACK(offsets, returned, of_function, key_at, its_ticket, its_weight, ...) ({ \
    long status_ = -1; \
    u64 first_ = 2 * cpu_number(), try_; \
    _Pragma("nounroll") for (try_ = 0; try_ < TRIES_FOR_A_STACK_BLOCK; try_++) \
        if (!SWAP_IF(A->stack_blocks[(first_ + try_) & (COUNT(A->stack_blocks) - 1)].busy, 0, 1)) \
            break; \
    try_ = SETTLE(try_); \
    OPAQUE(try_); \
    if (try_ < TRIES_FOR_A_STACK_BLOCK) { \
        u64 index_ = SETTLE(first_ + try_); \
        OPAQUE(index_); \
        struct stack_block *block_ = &A->stack_blocks[index_ & (COUNT(A->stack_blocks) - 1)]; \
        struct stack_head *head_ = &block_->head; \
        head_->time = now(); \
        head_->pid = pid_and_tid() >> 32; \
        head_->ticket = (its_ticket); \
        head_->weight = (its_weight); \
        head_->has_returned = (returned); \
        head_->function = (of_function); \
        if (key_at) \
            read_kernel(block_->key, sizeof(block_->key), (u64)(key_at)); \
        read_kernel(head_->registers, sizeof(head_->registers), user_registers(typed_task())); \
        TAKE_STACK(block_, offsets, __VA_ARGS__); \
        u64 size_ = ONCE(head_->size); \
        AT_MOST(size_, MOST_STACK_BYTES); \
        status_ = ring_output(ctx, MAP(STACKS_MAP), THIS_CPU, head_, sizeof(*head_) + sizeof(block_->key) + size_); \
        RELEASE(block_); \
    } \
    SETTLE(status_); \
})

#define NEW_TICKET ((u64)random_number() << 32 | random_number() | 1)
