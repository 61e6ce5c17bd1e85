/* Whether the hooked code runs in an interrupt, from the kernel's preempt_count. Its bit 8 is set in a softirq.
 * From bit `shift` on, four bits count hardware interrupts, and the next is set in an NMI, which counts as one too. */

enum { IN_SOFTIRQ = 0x100 };
#define HARDIRQS(count, shift) ((count) >> (shift) & 0xf)

/* Each is other than 0 in an interrupt, not counting one by which the hook itself runs. */
#define IN_INTERRUPT_BESIDE_NONE(count, shift) ((u64)(count) & (IN_SOFTIRQ | 0xfULL << (shift)))
#define IN_INTERRUPT_BESIDE_SAMPLE(count, shift) ((u64)(count) & (IN_SOFTIRQ | 0xeULL << (shift)))
#define IN_INTERRUPT_BESIDE_BREAKPOINT(count, shift) ({ \
    u64 count_ = (count); \
    (count_ & IN_SOFTIRQ) | (HARDIRQS(count_, shift) - (count_ >> ((shift) + 4) & 1)); \
})

/* The status of a value that is absent, such as a term of the running task in an interrupt. A failed read beside it
 * hides it. */
#define ABSENT (NO_RESULT | NO_RESULT >> 5)
#define ABSENT_UNLESS_ZERO(number) (SIGN_OF(-(number)) & ABSENT)
#define IS_ABSENT(status) ((u64)(status) >> 58 == ABSENT >> 58)
