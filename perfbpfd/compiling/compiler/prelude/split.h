/* `split`: dividing a call's time by the scheduler's own accounts of its thread. That takes no hook in the scheduler.
 * Each of the first three macros gives a number that only grows, and both ends of the call read them all. */

enum { TRIES_BETWEEN_TICKS = 3 };

/* All the time that the running task has not run, plus a constant.
 *
 * The kernel adds up a task's run time only now and then, as of the stamp exec_start. So the stamp less that sum stands
 * still while the task runs. The stamp is by a clock of its CPU that leaves out interrupts and stolen time, and adding
 * those again makes it the same on all CPUs. The numbers are read anew if a tick has changed them meanwhile. */
#define TIME_OFF_CPU(task, run_time_at, stamp_at, cfs_rq_at, rq_at, clock_at, task_clock_at) ({ \
    u64 off_; \
    _Pragma("nounroll") for (int try_ = 0; try_ < TRIES_BETWEEN_TICKS; try_++) { \
        u64 queue_ = KNOWN_FIELD(u64, KNOWN_FIELD(u64, task, cfs_rq_at), rq_at); \
        u64 clock_ = KNOWN_FIELD(u64, queue_, clock_at), stamp_ = KNOWN_FIELD(u64, task, stamp_at); \
        off_ = stamp_ - KNOWN_FIELD(u64, task, run_time_at) + clock_ - KNOWN_FIELD(u64, queue_, task_clock_at); \
        if (LIKELY(KNOWN_FIELD(u64, queue_, clock_at) == clock_ && KNOWN_FIELD(u64, task, stamp_at) == stamp_)) \
            break; \
    } \
    SETTLE(off_); \
})

/* All the time that it has waited for a CPU. */
#define TIME_RUNNABLE(task, run_delay_at) KNOWN_FIELD(u64, task, run_delay_at)

/* Twice the number of its sleeps. On its way into one it is 1 less, since that sleep may have been counted already. */
#define SLEEPS(task, switches_at, state_at) \
    SETTLE(2 * KNOWN_FIELD(u64, task, switches_at) - !!KNOWN_FIELD(u32, task, state_at))

#define AT_LEAST_0_AT_MOST(number, most) SETTLE(FAILED(number) ? 0 : (number) > (most) ? (most) : (number))

/* From the growth of those three, declare the parts of `latency`. They add up to it.
 * Without a sleep, what was neither run nor waited was taken by interrupts or the hypervisor, and counts as running. */
#define SPLIT_LATENCY(off_cpu, waited, sleeps) \
    u64 runnable = AT_LEAST_0_AT_MOST(waited, latency); \
    u64 blocked = AT_LEAST_0_AT_MOST((sleeps) ? (off_cpu) - runnable : 0, latency - runnable); \
    u64 running = latency - runnable - blocked
