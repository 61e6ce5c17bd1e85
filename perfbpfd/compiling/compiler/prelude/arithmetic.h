/* Operations that BPF lacks, or that have no result for some operands. None has a branch. */

/* The status of an operation with no result. The kernel's errors have the next bit set too, which tells them apart. */
#define NO_RESULT (1ULL << 63)
/* The status of a pod's name that the daemon has not yet told the program. */
#define UNNAMED (NO_RESULT | NO_RESULT >> 2)
/* The status of a string that is too long for a key. */
#define LONG_KEY (NO_RESULT | NO_RESULT >> 3)
/* The status of a register of unknown type that is a large number as 64 bits, and a negative one as 32. */
#define UNTYPED (NO_RESULT | NO_RESULT >> 4)
#define UNTYPED_IF_AMBIGUOUS(number) (SIGN_OF(NO_RESULT_IF_ZERO((u64)(number) >> 31 ^ 1)) & UNTYPED)

/* Of a number and its negation one is negative, unless it is 0. */
#define NO_RESULT_UNLESS_ZERO(number) (((number) | -(number)) & NO_RESULT)
#define NO_RESULT_IF_ZERO(number) (NO_RESULT_UNLESS_ZERO(number) ^ NO_RESULT)

/* The compiler must not see the test for 0, or it would conclude from the division that the divisor is not. */
#define UNSIGNED(a, operator, b) ({ \
    u64 divisor_ = (b); \
    OPAQUE(divisor_); \
    (u64)(a) operator divisor_; \
})

#define SIGN_OF(number) ((u64)((s64)(number) >> 63))
#define WITH_SIGN(number, sign) (((number) ^ (sign)) - (sign))
#define MAGNITUDE(number) WITH_SIGN((u64)(number), SIGN_OF(number))
#define SIGNED_QUOTIENT(a, b) WITH_SIGN(UNSIGNED(MAGNITUDE(a), /, MAGNITUDE(b)), SIGN_OF((a) ^ (b)))
#define SIGNED_REMAINDER(a, b) WITH_SIGN(UNSIGNED(MAGNITUDE(a), %, MAGNITUDE(b)), SIGN_OF(a))

/* Shift a variable that is not 0 to the left until its top bit is set. Gives the place that this bit had. */
#define SHIFT_TO_TOP(variable) ({ \
    u64 place_ = 63; \
    _Pragma("unroll") \
    for (int bits_ = 32; bits_; bits_ /= 2) { \
        u64 negative_if_empty_ = ((variable) >> (64 - bits_)) - 1; \
        OPAQUE(negative_if_empty_); \
        u64 shift_ = (negative_if_empty_ >> 63) * bits_; \
        (variable) <<= shift_; \
        place_ -= shift_; \
    } \
    place_; \
})
