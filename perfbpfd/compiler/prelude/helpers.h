/* The kernel's helpers, and ways to steer the compiler and the verifier.
 *
 * Each generated program declares its own structs, and these names, which the macros of all headers use:
 *   ctx             the hook's context
 *   A               the probe's arena (layout/arena.py)
 *   F               this run's frame (layout/probe.py)
 *   word            a spare word on the stack
 *   out             the label at its end
 *   EXCLUSIVE       the kernel never runs two of the probe's programs at once on a CPU
 *   REORDERS_LOADS  the machine may let a load pass an earlier one
 * A macro's own variables end in an underscore. */

/* Helpers are declared by number, under names that bcc's rewriter does not know and leaves alone. */
static void *(*const map_lookup)(void *, void *) = (void *)1;
static long (*const map_update)(void *, void *, void *, u64) = (void *)2;
static long (*const map_delete)(void *, void *) = (void *)3;
static u64 (*const now)(void) = (void *)5;
static u64 (*const cpu_number)(void) = (void *)8;
static u64 (*const pid_and_tid)(void) = (void *)14;
static u64 (*const gid_and_uid)(void) = (void *)15;
static long (*const get_comm)(void *, u32) = (void *)16;
static long (*const ring_output)(void *, void *, u64, void *, u64) = (void *)25;
static u64 (*const task_address)(void) = (void *)35;
static long (*const get_stack)(void *, void *, u32, u64) = (void *)67;
static long (*const read_user)(void *, u32, u64) = (void *)112;
static long (*const read_kernel)(void *, u32, u64) = (void *)113;
static long (*const read_user_string)(void *, u32, u64) = (void *)114;
static long (*const read_kernel_string)(void *, u32, u64) = (void *)115;
static u64 (*const typed_task)(void) = (void *)158;
static u64 (*const function_address)(void *) = (void *)173;

/* The helpers' flags and results: BPF_NOEXIST, BPF_EXIST, -EEXIST and BPF_F_CURRENT_CPU. */
enum { IF_NEW = 1, IF_THERE = 2, ALREADY_THERE = -17, THIS_CPU = 0xffffffff };
#define FAILED(status) ((s64)(status) < 0)

/* The loader patches these three: a map, the address of the arena, and the site's id. */
#define MAP(placeholder) ((void *)bpf_pseudo_fd(1, placeholder))
#define THE_ARENA ((void *)bpf_pseudo_fd(2, ARENA_MAP))
#define SITE ((u64)bpf_pseudo_fd(7, 0))

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

/* The compiler forgets what it knew of a variable. After FINISH, it forgets what it knew of memory too. */
#define OPAQUE(variable) asm volatile("" : "+r"(variable))
#define FINISH(variable) asm volatile("" : "+r"(variable) : : "memory")

/* Words that other CPUs or the daemon use too. */
#define ONCE(place) (*(volatile u64 *)&(place))
#define ATOMIC_ADD(place, n) ((void)__sync_fetch_and_add(&(place), n))
#define SWAP_IF(place, from, to) __sync_val_compare_and_swap(&(place), from, to)
/* Add, after all earlier stores: an atomic add whose result is used is also a full barrier. */
#define PUBLISH(place, n) do { \
    u64 was_ = __sync_fetch_and_add(&(place), n); \
    OPAQUE(was_); \
} while (0)

/* The number, of which the verifier no longer knows the branch that it came from.
 * It would otherwise walk every combination of such branches. */
#define SETTLE(number) ((u64)(number) + ONCE(A->zero))

/* The address of an element, or of the first if the index is not below `count`.
 * The test and the sum are one statement. Otherwise the compiler may put the index on the stack before the test and
 * then use that copy, whose bounds Linux 6.1 does not know. */
#define ELEMENT(array, index, count) ({ \
    typeof(&(array)[0]) element_ = (array); \
    u64 offset_ = (index); \
    asm volatile("if %1 >= %2 goto +2; %1 *= %3; %0 += %1" \
                 : "+r"(element_), "+r"(offset_) : "i"(count), "i"(sizeof(*element_))); \
    element_; \
})
#define AT(array, index) ELEMENT(array, index, COUNT(array))

/* An index for a hash, into an array whose length is a power of two (Fibonacci hashing). */
#define INDEX_OF_HASH(hash, array) ((hash) * 0x9e3779b97f4a7c15ULL >> (64 - __builtin_ctzll(COUNT(array))))
