/* Noticing that the kernel has skipped a program, so that no end takes the start of an earlier call.
 *
 * A watch has the addresses of the kernel's counters (see watches.py), what each showed last, and when it was last
 * found to have grown. The first half of them are summed up in noticed[0], and the others in noticed[1]. */

#define COUNTERS(watch) COUNT((watch)->counters)

/* Ends read one counter per microsecond at most. A skip in the last moments of a call may so go unnoticed, and that
 * is also the most by which a latency can be too long. */
#define BLIND_NS(watch) (1000 * (s64)COUNTERS(watch))
/* Starts read them too, or an earlier skip would first be noticed by an end, whose call would be lost for it. While
 * there are skips they do so as often as ends, and after a second without any, only now and then. */
enum { CALM_AFTER_NS = 1000000000, WHEN_CALM_EVERY_NS = 10000000 };

/* Read the counters, if that was last done more than `period` before `time`. It gives whether it did.
 * Each swap is a barrier: whoever sees the new value also sees the times that were written before it. */
#define LOOK_FOR_SKIPS(watch, time, period) ({ \
    u64 looked_ = ONCE((watch)->looked); \
    int is_due_ = (s64)((time) - looked_) > (period); \
    ORDER_AFTER(watch, looked_); \
    if (UNLIKELY(is_due_)) { \
        _Pragma("nounroll") for (u64 i_ = 0; i_ < COUNTERS(watch); i_++) { \
            struct counter *counter_ = AT((watch)->counters, i_); \
            u64 seen_ = ONCE(counter_->seen), address_ = ONCE(counter_->address); \
            u64 count_ = address_ ? KERNEL_WORD(address_) : 0; \
            if (count_ == seen_) \
                continue; \
            ONCE(*AT((watch)->noticed, i_ >= COUNTERS(watch) / 2)) = ONCE(counter_->noticed) = now(); \
            SWAP_IF(counter_->seen, seen_, count_); \
        } \
        s64 calm_since_ = (time) - CALM_AFTER_NS; \
        int is_calm_ = (s64)ONCE((watch)->noticed[0]) < calm_since_ && (s64)ONCE((watch)->noticed[1]) < calm_since_; \
        ONCE((watch)->start_period) = is_calm_ ? WHEN_CALM_EVERY_NS : BLIND_NS(watch); \
        SWAP_IF((watch)->looked, looked_, time); \
    } \
    is_due_; \
})

/* The time of a start. It is later than any skip that the start itself has noticed. */
#define TIME_OF_START(number) ({ \
    struct watch *watch_ = &A->watches[number]; \
    u64 time_ = now(); \
    LOOK_FOR_SKIPS(watch_, time_, (s64)ONCE(watch_->start_period)) ? now() : time_; \
})

#define SINCE_START(noticed) (ONCE(noticed) >= F->call.since)

/* At an end: leave if `is_doubtful`, which may use `watch_`, once the watch is up to date. */
#define CHECK_WATCH(number, time, is_doubtful) do { \
    struct watch *watch_ = &A->watches[number]; \
    u64 time_ = (time); \
    if ((s64)(time_ - F->call.since) > BLIND_NS(watch_)) { \
        LOOK_FOR_SKIPS(watch_, time_, BLIND_NS(watch_)); \
        if (UNLIKELY(is_doubtful)) \
            LEAVE(skipped); \
    } \
} while (0)

/* With `until`, one skip is enough: of this start's true end, or of a start that would have replaced it. */
#define CHECK_SKIPS(time) CHECK_WATCH(0, time, SINCE_START(watch_->noticed[0]) || SINCE_START(watch_->noticed[1]))

/* A return takes an earlier call's start only if that call's return was lost and its own entry was skipped too.
 * If the thread has `stayed` on one CPU, both happened there. A kretprobe `loses_returns` with no skip. */
#define CHECK_SKIPS_OF_CALL(time, stayed, loses_returns) CHECK_WATCH(SITE_NUMBER, time, ({ \
    u64 *of_entry_ = &watch_->noticed[0], *of_return_ = &watch_->noticed[1]; \
    if (stayed) { \
        of_entry_ = &AT(watch_->counters, cpu_number())->noticed; \
        of_return_ = &AT(watch_->counters, cpu_number() + COUNTERS(watch_) / 2)->noticed; \
    } \
    SINCE_START(*of_entry_) && ((loses_returns) || SINCE_START(*of_return_)); \
}))

/* Two other causes leave their time in the arena, and all older starts are lost. */
#define NOTE(cause) (ONCE(A->cause) = now())
#define CHECK_NONE_SINCE_START(cause, book) do { \
    if (UNLIKELY(SINCE_START(A->cause))) \
        LEAVE(book); \
} while (0)

/* The skip detector, at a switch of tasks: whether the next task runs with kprobe and tracepoint programs held off.
 * That is so while another task is preempted in a system call on a map. */
#define ARE_PROGRAMS_HELD_OFF(variable) (*(int *)OF_THIS_CPU(variable))
