/* The kernel's helpers, and ways to steer the compiler and the verifier.
 *
 * Each generated program declares its own structs, and these names, which the macros of all headers use:
 *   ctx             the hook's context
 *   A               the probe's arena (layout/arena.py)
 *   F               this run's frame (layout/frames.py)
 *   word            a spare word on the stack
 *   out             the label at its end
 *   EXCLUSIVE       the kernel never runs two of the probe's programs at once on a CPU
 *   REORDERS_LOADS  the machine may let a load pass an earlier one
 *   CAST_FUNCTION, CAST_STRUCT and LOWEST_IN_KERNEL   for direct loads (memory.h); the first is 0 if there are none
 * A macro's own variables end in an underscore. */

#if __clang_major__ < 12
#error no compare-and-swap
#endif

/* Helpers are declared by number, under names that bcc's rewriter does not know and leaves alone. */
static void *(*const map_lookup)(void *, void *) = (void *)1;
static long (*const map_update)(void *, void *, void *, u64) = (void *)2;
static long (*const map_delete)(void *, void *) = (void *)3;
static u64 (*const now)(void) = (void *)5;
static u32 (*const random_number)(void) = (void *)7;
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
static long (*const get_task_stack)(u64, void *, u32, u64) = (void *)141;
static void *(*const this_cpu_address)(void *) = (void *)154;
static u64 (*const typed_task)(void) = (void *)158;
static u64 (*const function_address)(void *) = (void *)173;
static u64 (*const attach_cookie)(void *) = (void *)174;
static u64 (*const user_registers)(u64) = (void *)175;

/* The helpers' flags and results: BPF_NOEXIST, BPF_EXIST, -EEXIST and BPF_F_CURRENT_CPU. */
enum { IF_NEW = 1, IF_THERE = 2, ALREADY_THERE = -17, THIS_CPU = 0xffffffff };
#define FAILED(status) ((s64)(status) < 0)

/* The loader patches these: a map, the address of the arena, the site's id, and its number among the probe's. */
#define MAP(placeholder) ((void *)bpf_pseudo_fd(1, placeholder))
#define THE_ARENA ((void *)bpf_pseudo_fd(2, ARENA_MAP))
#define SITE ((u64)bpf_pseudo_fd(7, 0) + site_cookie)
#define SITE_NUMBER ((u64)bpf_pseudo_fd(8, 0))
/* And these, for a program that looks at its probe's switch by itself: the address of that, and the program's token. */
#define IS_SWITCHED_ON (*(volatile u64 *)bpf_pseudo_fd(10, 0) == (u64)bpf_pseudo_fd(9, 0))
/* The kernel patches this one: the address of a variable that each CPU has, by its id in BTF. */
#define OF_THIS_CPU(variable) this_cpu_address((void *)bpf_pseudo_fd(3, variable))

/* A program that may serve many sites has a variable of this name instead. A multi-link puts the id there. */
enum { site_cookie = 0 };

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
/* Add, and give what was there. The instruction is spelled in bytes, because bcc from 0.32 asks for the first version
 * of the instruction set, in which LLVM from 20 refuses it. Its second byte has the numbers of its two registers. */
#define NUMBER_OF(operand) ".irp n,0,1,2,3,4,5,6,7,8,9\n.ifc " operand ",r\\n\n.set .Lnumber,\\n\n.endif\n.endr\n"
#define FETCH_AND_ADD(place, n) ({ \
    u64 value_ = (n); \
    asm volatile(NUMBER_OF("%0") ".set .Lvalue,.Lnumber\n" NUMBER_OF("%1") \
                 ".byte 0xdb, .Lvalue * 16 + .Lnumber, 0, 0, 1, 0, 0, 0" \
                 : "+&r"(value_) : "r"(&(place)) : "memory"); \
    value_; \
})
/* Add, after all earlier stores: unlike a plain atomic add, one that fetches is a full barrier. */
#define PUBLISH(place, n) ((void)FETCH_AND_ADD(place, n))

/* Make loads through `pointer` wait for the load that gave `loaded`, on a machine that would not by itself.
 * Old kernels have no load-acquire for BPF, but such machines keep the order if an address depends on a load.
 * The sum adds 0, and neither the compiler nor the JIT looks into it. */
#define ORDER_AFTER(pointer, loaded) do { \
    if (REORDERS_LOADS) { \
        u64 zero_ = (loaded); \
        asm volatile("%1 &= 0; %0 += %1" : "+r"(pointer), "+r"(zero_)); \
    } \
} while (0)

/* The number, of which the verifier no longer knows the branch that it came from.
 * It would otherwise walk every combination of such branches. */
#define SETTLE(number) ((u64)(number) + ONCE(A->zero))

/* Bound a variable. In this form, the verifier sees the bound on the very register that is used next. */
#define AT_MOST(variable, most) asm volatile("if %0 <= %1 goto +1; %0 = %1" : "+r"(variable) : "i"(most))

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
