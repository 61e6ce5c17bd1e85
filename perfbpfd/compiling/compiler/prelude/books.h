/* The books: the counters, on each CPU, that say what became of every hit and every event. */

#define CPU_INDEX (cpu_number() & (COUNT(A->cpus) - 1))
#define CPU (&A->cpus[CPU_INDEX])

/* Add to a word of this CPU's own. That needs no lock if no other program of the probe can interrupt this one. */
#define ADD_OWN(place, n) do { \
    if (EXCLUSIVE) \
        (place) += (n); \
    else \
        ATOMIC_ADD(place, n); \
} while (0)

#define BOOK(book) ADD_OWN(CPU->book, 1)

/* End the program, and count that in a book. */
#define LEAVE(book) do { \
    BOOK(book); \
    goto out; \
} while (0)

/* Each program defines LEAVE_IF_UNTYPED, since only some probes have that book. */
#define LOSE_IF_FAILED(status) do { \
    if (FAILED(status)) { \
        if (FAILED((u64)(status) << 1)) \
            LEAVE(read_fault); \
        if (FAILED((u64)(status) << 2)) \
            LEAVE(unnamed); \
        LEAVE_IF_UNTYPED(status); \
        LEAVE(no_result); \
    } \
} while (0)

#define UNMATCHED_IF_FAILED(status) do { \
    if (FAILED(status)) \
        LEAVE(unmatched); \
} while (0)

/* Count a label that was cut. */
#define COUNT_IF_CUT(place) do { \
    if (UNLIKELY(CUT_MARK(place, sizeof(place)))) \
        BOOK(labels_cut); \
} while (0)

#define SEND_EVENT() do { \
    if (ring_output(ctx, MAP(EVENTS_MAP), THIS_CPU, &F->event, sizeof(F->event))) \
        LEAVE(events_lost); \
    BOOK(events_sent); \
} while (0)
