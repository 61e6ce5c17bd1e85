/* Scratch blocks: room in the arena for what does not fit the stack.
 * Programs may interrupt or preempt each other, so there are several blocks, and each program takes one for itself. */

/* Take a block: one of this CPU's, or if its programs can pile up or it has none, any of the next. It gives false if
 * all are taken. Even then `block` is not NULL, because older verifiers cannot tell that the result was tested. */
#define CLAIM(block) ({ \
    u64 own_ = COUNT(A->scratch) / COUNT(A->cpus), tries_ = EXCLUSIVE && own_ ? own_ : SHARED_BLOCKS; \
    u64 first_ = CPU_INDEX * own_, try_; \
    _Pragma("nounroll") for (try_ = 0; try_ < tries_; try_++) \
        if (!SWAP_IF(A->scratch[(first_ + try_) & (COUNT(A->scratch) - 1)].busy, 0, 1)) \
            break; \
    try_ = SETTLE(try_); \
    u64 index_ = first_ + try_; \
    OPAQUE(index_); \
    block = &A->scratch[index_ & (COUNT(A->scratch) - 1)]; \
    try_ < tries_; \
})

#define RELEASE(block) PUBLISH((block)->busy, -1)
