/* Sending a copy of the running task's user stack to the unwinder. stacks/record.py describes the record. */

/* Exactly one in each run of `every` hits is taken. Its place in the run varies, or a program that goes round a loop
 * might always be sampled at the same point. */
#define IS_SAMPLED(every) ({ \
    u64 turn_ = FETCH_AND_ADD(A->sample_turn, 1), mixed_ = (turn_ / (every) + 1) * 0x9e3779b97f4a7c15ULL; \
    mixed_ = (mixed_ ^ mixed_ >> 29) * 0xbf58476d1ce4e5b9ULL; \
    turn_ % (every) == (mixed_ >> 32) % (every); \
})

/* The members from `utask` on are 0 in a kernel without uprobes. */
struct task_offsets {
    u64 mm, start_stack, thread_pointer, utask, return_instances, stack, orig_ret_vaddr, next;
};

enum { TRIES_FOR_A_STACK_BLOCK = 4 };

/* How much lies above `base`. The first thread's frames end at start_stack, and another's at its own data. */
static __always_inline u64 stack_size(u64 base, struct task_offsets at, u64 zero)
{
    u64 word, task = task_address() + zero, mm = PLAIN_AT(task + at.mm);
    u64 of_first = PLAIN_AT(mm + at.start_stack) - base, of_other = PLAIN_AT(task + at.thread_pointer) - base;

    AT_MOST(of_first, MOST_STACK_BYTES);
    AT_MOST(of_other, MOST_STACK_BYTES);
    return ((of_first < of_other ? of_first : of_other) & ~7ULL) + zero;
}

/* A page that the task has never touched cannot be read, and is left as zeros. Gives the end of the last that could. */
static __always_inline u64 copy_stack(char *to, u64 base, u64 size, u64 zero)
{
    u64 done = zero, end = zero;

#pragma nounroll
    for (int turn = 0; turn <= MOST_STACK_BYTES / STACK_PIECE && done < size; turn++) {
        u64 piece = STACK_PIECE - ((base + done) & (STACK_PIECE - 1));

        piece = (piece < size - done ? piece : size - done) + zero;
        OPAQUE(piece);
        u64 next = done + piece;
        AT_MOST(piece, STACK_PIECE);
        u64 all_ones_if_failed = (s64)read_user(ELEMENT(to, done, MOST_STACK_BYTES), piece, base + done) >> 63;

        OPAQUE(all_ones_if_failed);
        end = ((end & all_ones_if_failed) | (next & ~all_ones_if_failed)) + zero;
        done = next + zero;
        OPAQUE(done);
        OPAQUE(end);
    }
    return end;
}

static __always_inline void copy_returns(u64 *returns, struct task_offsets at, u64 zero)
{
    u64 word, call = at.utask ? PLAIN_AT(task_address() + zero + at.utask) : 0;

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

/* `sp_at` and `ip_at` are positions among the registers, and `key_at` is the address of the key, or 0.
 * It gives a negative status if the record found no room. */
#define SEND_USER_STACK(offsets, sp_at, ip_at, returned, of_function, key_at, its_ticket, its_weight) ({ \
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
        head_->base = head_->size = 0; \
        if (head_->registers[ip_at] && PLAIN_AT(task_address() + (offsets).mm)) { \
            ONCE(head_->base) = (head_->registers[sp_at] - RED_ZONE) & ~7ULL; \
            ONCE(head_->size) = stack_size(ONCE(head_->base), offsets, ONCE(A->zero)); \
            ONCE(head_->size) = copy_stack((char *)block_->bytes, ONCE(head_->base), ONCE(head_->size), ONCE(A->zero)); \
            copy_returns(head_->returns, offsets, ONCE(A->zero)); \
        } \
        u64 size_ = ONCE(head_->size); \
        AT_MOST(size_, MOST_STACK_BYTES); \
        status_ = ring_output(ctx, MAP(STACKS_MAP), THIS_CPU, head_, sizeof(*head_) + sizeof(block_->key) + size_); \
        RELEASE(block_); \
    } \
    SETTLE(status_); \
})

#define NEW_TICKET ((u64)random_number() << 32 | random_number() | 1)
