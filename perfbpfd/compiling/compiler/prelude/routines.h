/* Routines: functions that are compiled apart, and that the loader joins to each program that names them.
 * Each takes one pointer. compiler/routines.py has their numbers. */

static long (*const repeat_routine)(u32, void *, void *, u64) = (void *)181;

#define RUN(routine, data) ((long (*)(void *))(FIRST_ROUTINE_CALL + ROUTINE_##routine))(data)

/* Run a routine until it gives 1, or so many times. The verifier follows it only once. */
#define REPEAT(routine, most, data) repeat_routine(most, (void *)bpf_pseudo_fd(4, ROUTINE_##routine), data, 0)

/* End a routine that is repeated, in a way that shows the verifier that it gives 0 or 1. */
#define RETURN_WHETHER_DONE(is_done) do { \
    u64 is_done_ = (is_done); \
    AT_MOST(is_done_, 1); \
    return is_done_; \
} while (0)
