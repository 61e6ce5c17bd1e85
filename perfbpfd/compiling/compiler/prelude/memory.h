/* Reading kernel and user memory, and working on runs of words. */

#define IS_IN_KERNEL(address) ((s64)(address) < 0)

/* An unsigned field of the context, or of another struct whose type the verifier knows. That allows a load only from
 * the struct's own address, with the offset in the instruction. Left to itself, the compiler may add the two once for
 * several loads. */
#define KNOWN_FIELD(type, pointer, offset) ({ \
    u64 field_; \
    asm volatile("%0 = *(" #type " *)(%1 + %2)" : "=r"(field_) : "r"(pointer), "i"(offset)); \
    field_; \
})

/* Read bytes or a string from either kind of memory. They give a negative status if that fails.
 * A failed read zeroes its target, so the rest of a chain of pointers fails too. */
#define PEEK(to, bytes, from) ({ \
    u64 at_ = from; \
    IS_IN_KERNEL(at_) ? read_kernel(to, bytes, at_) : read_user(to, bytes, at_); \
})
#define PEEK_STRING(to, bytes, from) ({ \
    u64 at_ = from; \
    IS_IN_KERNEL(at_) ? read_kernel_string(to, bytes, at_) : read_user_string(to, bytes, at_); \
})

/* Read a string. If it goes on past its room, it gets a mark in the place of its NUL. */
#define CUT_MARK(place, bytes) (((volatile u8 *)(place))[(bytes) - 1])
#define PEEK_MARKED_STRING(to, bytes, from) ({ \
    u64 from_ = from; \
    long size_ = PEEK_STRING(to, bytes, from_); \
    if (UNLIKELY(size_ == (bytes)) && (PEEK(&word, 1, from_ + (bytes) - 1) || (u8)word)) \
        CUT_MARK(to, bytes) = CUT; \
    size_; \
})

/* A pointer as a plain number, of which the verifier tracks nothing: one that lies at an address, or one at hand.
 * Putting a register into the machine's own byte order takes no instruction, and the result is a number. */
#define PLAIN_AT(address) ({ read_kernel(&word, 8, (u64)(address)); word; })
#define PLAIN(pointer) ({ \
    u64 plain_ = (u64)(pointer); \
    asm volatile("%0 = le64 %0" : "+r"(plain_)); \
    plain_; \
})

/* Direct loads, which take a third of a helper's instructions. The kernel's bpf_rdonly_cast, whose id in BTF is
 * CAST_FUNCTION, passes any number off as a pointer to a struct. CAST_STRUCT is one that begins with a 64-bit number.
 * The loader tells it from a helper, and the verifier then removes the call. A load that faults gives 0.
 * The load is spelled out, so that the compiler shares it with none from another kind of memory. */
#define LOAD_DIRECTLY(type, address) ({ \
    u64 loaded_ = ((u64 (*)(u64, u64))CAST_FUNCTION)(address, CAST_STRUCT); \
    asm volatile("%0 = *(" #type " *)(%0 + 0)" : "+r"(loaded_) : : "memory"); \
    loaded_; \
})
/* The last 16 MB have errors that are passed as pointers, and x86's vsyscall page, where a load crashes some kernels. */
#define MAY_LOAD_DIRECTLY(address) (CAST_FUNCTION && (address) - LOWEST_IN_KERNEL < -(1ULL << 24) - LOWEST_IN_KERNEL)

/* A word of the kernel's that is sure to be there. */
#define KERNEL_WORD(address) (CAST_FUNCTION ? LOAD_DIRECTLY(u64, address) : PLAIN_AT(address))

/* Read a number into a variable, and give the status. A direct load tells no 0 from a fault, so the helper has to
 * confirm a 0, unless the memory `is_mapped` for sure. */
#define PEEK_NUMBER(to, type, from, is_mapped) ({ \
    u64 from_ = from, status_; \
    if (LIKELY(MAY_LOAD_DIRECTLY(from_) && (((to) = LOAD_DIRECTLY(type, from_)) || (is_mapped)))) { \
        status_ = SETTLE(0); \
    } else { \
        status_ = PEEK(&word, sizeof(type), from_); \
        (to) = (type)word; \
    } \
    status_; \
})

#define EACH_WORD(i, bytes) _Pragma("unroll") for (u64 i = 0; i < (bytes) / 8; i++)

/* A pointer for one pass over many words.
 * Without it the compiler keeps each word's address for the next pass, on the stack, and runs out of that. */
#define WORDS(pointer, bytes) ({ \
    volatile u64 *words_ = (void *)(pointer); \
    if ((bytes) > 16) \
        OPAQUE(words_); \
    words_; \
})

/* In a pass over many words, finish `result` after every second one.
 * Without it the compiler loads all the words first, and runs out of stack. */
#define PACE(result, i, bytes) do { \
    if ((i) % 2 && (bytes) > 16) \
        FINISH(result); \
} while (0)

#define ZERO(to, bytes) do { \
    volatile u64 *to_ = WORDS(to, bytes); \
    EACH_WORD(i_, bytes) \
        to_[i_] = 0; \
} while (0)

#define COPY(to, from, bytes) do { \
    volatile u64 *to_ = WORDS(to, bytes), *from_ = WORDS(from, bytes); \
    EACH_WORD(i_, bytes) \
        to_[i_] = from_[i_]; \
} while (0)

#define SETTLE_WORDS(place, bytes) do { \
    volatile u64 *to_ = WORDS(place, bytes); \
    EACH_WORD(i_, bytes) \
        to_[i_] = SETTLE(to_[i_]); \
} while (0)

#define ARE_SAME(first, second, bytes) ({ \
    u64 differs_ = 0; \
    volatile u64 *first_ = WORDS(first, bytes), *second_ = WORDS(second, bytes); \
    EACH_WORD(i_, bytes) { \
        differs_ |= first_[i_] ^ second_[i_]; \
        PACE(differs_, i_, bytes); \
    } \
    !differs_; \
})

/* Keep only these bits of each word. */
#define KEEP_BITS(place, bytes, bits) do { \
    volatile u64 *to_ = WORDS(place, bytes); \
    EACH_WORD(i_, bytes) \
        to_[i_] &= (bits); \
} while (0)

/* These two have no branch, which the verifier would have to follow. The first is for small numbers. */
#define ALL_ONES_IF_ZERO(number) ((s64)((number) - 1) >> 63)
#define FAULT_BIT(status, bit) SETTLE((u64)(status) >> 63 << (bit))
