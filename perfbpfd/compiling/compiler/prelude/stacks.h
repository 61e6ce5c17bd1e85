/* Sending the running task's user stack to the unwinder. stacks/record.py describes the record. */

/* Exactly one in each run of `every` hits is taken. Its place in the run varies, or a program that goes round a loop
 * might always be sampled at the same point. */
#define IS_SAMPLED(every) ({ \
    u64 turn_ = FETCH_AND_ADD(A->sample_turn, 1), mixed_ = (turn_ / (every) + 1) * 0x9e3779b97f4a7c15ULL; \
    mixed_ = (mixed_ ^ mixed_ >> 29) * 0xbf58476d1ce4e5b9ULL; \
    turn_ % (every) == (mixed_ >> 32) % (every); \
})

/* Preempted programs may hold many. */
enum { TRIES_FOR_A_STACK_BLOCK = 32 };

/* Fill in a block's stack, once it has the registers. The arguments that end in `_at` are positions among those. */
#define TAKE_STACK(block, offsets, is_bystander, may_be_interpreted, ip_at, sp_at, fp_at, link_at) do { \
    volatile struct stack_head *its_ = &(block)->head; \
    u64 mm_ = PLAIN_AT(task_address() + (offsets).mm); \
    its_->base = its_->size = its_->interpreted = 0; \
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
    if ((may_be_interpreted) && (!work_->end || work_->rules_met & RULE_IN_INTERPRETER)) \
        its_->interpreted = interpreted_frames( \
            ctx, (block)->interpreted, (char *)(block)->bytes + ROOM_FOR_WALK, its_->family, \
            PLAIN_AT(task_address() + (offsets).thread_pointer), its_->registers[sp_at]); \
    if (!(its_->size = work_->end)) { \
        its_->stopped_at = work_->after ?: 1; \
        work_->wanted = stack_size(its_->base, offsets); \
        copy_stack((char *)(block)->bytes, work_, its_->base); \
        its_->size = work_->end < work_->wanted ? work_->end : work_->wanted; \
        copy_returns((block)->head.returns, offsets); \
    } \
    u64 added_ = 8 * (its_->interpreted & (MOST_INTERPRETED - 1)), before_ = its_->size; \
    if (added_) { \
        AT_MOST(before_, MOST_STACK_BYTES); \
        read_kernel((char *)(block)->bytes + before_, added_, (u64)(block)->interpreted); \
        its_->size += added_; \
    } \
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
        AT_MOST(size_, sizeof(block_->bytes)); \
        status_ = ring_output(ctx, MAP(STACKS_MAP), THIS_CPU, head_, sizeof(*head_) + sizeof(block_->key) + size_); \
        RELEASE(block_); \
    } \
    SETTLE(status_); \
})

#define NEW_TICKET ((u64)random_number() << 32 | random_number() | 1)
