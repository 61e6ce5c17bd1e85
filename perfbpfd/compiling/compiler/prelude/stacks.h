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

/* Run `steps`, which set `status_`, with a block in `block_` and its head in `head_`.
 * It gives a negative status if there was no block. */
#define WITH_STACK_BLOCK(steps) ({ \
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
        head_->ticket = head_->weight = head_->keep_as = head_->kept_as = 0; \
        steps; \
        RELEASE(block_); \
    } \
    SETTLE(status_); \
})

/* These three are such steps. `key_at` is the address of the key, or 0. The last arguments are TAKE_STACK's. */
#define ADDRESS_RECORD(key_at, its_ticket, its_weight) ({ \
    head_->ticket = (its_ticket); \
    head_->weight = (its_weight); \
    if (key_at) \
        read_kernel(block_->key, sizeof(block_->key), (u64)(key_at)); \
})
#define FILL_RECORD(offsets, returned, of_function, ...) ({ \
    head_->has_returned = (returned); \
    head_->function = (of_function); \
    read_kernel(head_->registers, sizeof(head_->registers), user_registers(typed_task())); \
    TAKE_STACK(block_, offsets, __VA_ARGS__); \
})
#define SEND_RECORD() ({ \
    u64 size_ = ONCE(head_->size); \
    AT_MOST(size_, sizeof(block_->bytes)); \
    status_ = ring_output(ctx, MAP(STACKS_MAP), THIS_CPU, head_, sizeof(*head_) + sizeof(block_->key) + size_); \
})

/* It gives a negative status if the record found no room. The last arguments are FILL_RECORD's. */
#define SEND_USER_STACK(key_at, its_ticket, its_weight, ...) \
    WITH_STACK_BLOCK((ADDRESS_RECORD(key_at, its_ticket, its_weight), FILL_RECORD(__VA_ARGS__), SEND_RECORD()))

#define NEW_TICKET ((u64)random_number() << 32 | random_number() | 1)

/* An id for the stack in a block, which is never 0. Equal stacks that the program has walked itself get the same, for as
 * long as the process maps no other code. Nothing tells whether two copies are of one stack, so each gets `unique`. */
#define STACK_ID(unique, offsets, ...) ({ \
    struct stack_work *hashing_ = (void *)block_->work; \
    hashing_->done = (unique); \
    if (!head_->base) { \
        hashing_->done = 1; \
    } else if (!head_->stopped_at) { \
        u64 hash_ = head_->family + PLAIN_AT(PLAIN_AT(task_address() + (offsets).mm) + (offsets).exec_vm); \
        MIX(hash_, head_->function); \
        hashing_->done = hash_; \
        _Pragma("nounroll") for (u64 at_ = 0; at_ <= MOST_WALKED + MOST_INTERPRETED; at_++) { \
            OPAQUE(at_); \
            if ((8 * at_ - ONCE(head_->size)) >> 63 == 0) \
                break; \
            hash_ = (hashing_->done ^ ONCE(*ELEMENT(block_->bytes, at_, MOST_WALKED + MOST_INTERPRETED + 1))); \
            hash_ *= RULE_MULTIPLIER; \
            hashing_->done = hash_ ^ hash_ >> 32; \
        } \
        hashing_->done = (hashing_->done | 1) & ~STACK_IS_UNIQUE; \
    } \
    hashing_->done; \
})

/* The id of the running task's stack, or one that has no stack if that could not be taken. */
#define WITH_STACK_ID(steps, ...) ({ \
    volatile u64 stack_id_ = SETTLE(NEW_TICKET | STACK_IS_UNIQUE); \
    WITH_STACK_BLOCK((FILL_RECORD(__VA_ARGS__), stack_id_ = SETTLE(STACK_ID(stack_id_, __VA_ARGS__)), steps)); \
    stack_id_; \
})

/* At a start: have the unwinder keep the stack. At its end: have that stack counted, or given to an event. */
#define KEEP_USER_STACK(...) WITH_STACK_ID((head_->keep_as = stack_id_, SEND_RECORD()), __VA_ARGS__)
#define SEND_KEPT_STACK(key_at, its_ticket, its_weight, id) WITH_STACK_BLOCK( \
    (ADDRESS_RECORD(key_at, its_ticket, its_weight), head_->kept_as = (id), head_->size = 0, SEND_RECORD()))

/* Send the stack with its id as the key, unless that has been done since the daemon last cleared A->sent_stacks. */
#define NAME_USER_STACK(is_kept, ...) WITH_STACK_ID(({ \
    u64 *sent_ = AT(A->sent_stacks, INDEX_OF_HASH(stack_id_, A->sent_stacks)); \
    if (ONCE(*sent_) != stack_id_) { \
        head_->weight = 1; \
        head_->keep_as = (is_kept) ? stack_id_ : 0; \
        block_->key[0] = stack_id_; \
        if (!SEND_RECORD() && !(stack_id_ & STACK_IS_UNIQUE)) \
            ONCE(*sent_) = stack_id_; \
    } \
}), __VA_ARGS__)
