/* Scratch blocks: room in the arena for what does not fit the stack.
 * Programs may interrupt each other, so a CPU has several blocks, and each program takes one for itself. */

/* Take a block of this CPU's. It gives false if all are taken.
 * Even then `block` is not NULL, because older verifiers cannot tell that the result was tested. */
#define CLAIM(block) ({ \
    u64 levels_ = COUNT(A->scratch) / COUNT(A->cpus), first_ = CPU_INDEX * levels_, level_; \
    _Pragma("nounroll") for (level_ = 0; level_ < levels_; level_++) \
        if (!SWAP_IF(A->scratch[first_ + level_].busy, 0, 1)) \
            break; \
    level_ = SETTLE(level_); \
    u64 index_ = first_ + level_; \
    OPAQUE(index_); \
    block = &A->scratch[index_ & (COUNT(A->scratch) - 1)]; \
    level_ < levels_; \
})

#define RELEASE(block) PUBLISH((block)->busy, -1)
