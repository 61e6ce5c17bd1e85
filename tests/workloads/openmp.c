/* Contends for a lock of GCC's OpenMP, between waits at a barrier.
 *
 *   openmp CGROUP locks COUNT
 *
 * Run it with OMP_WAIT_POLICY=passive, so that a thread that must wait sleeps at once. */
#define _GNU_SOURCE
#include <omp.h>
#include <sys/syscall.h>

#include "steps.h"

/* The lock is one word. What follows it is the program's own, and must not matter. */
static struct { omp_lock_t lock; int neighbours[2]; } guarded;
static volatile int rival;

static int sleeps_on_lock(int thread)
{
    char file[64];
    long call;
    void *address;

    snprintf(file, sizeof(file), "/proc/self/task/%d/syscall", thread);
    FILE *state = fopen(file, "r");
    int fields = state ? fscanf(state, "%ld %p", &call, &address) : 0;
    if (state)
        fclose(state);
    return fields == 2 && call == SYS_futex && address == &guarded.lock;
}

/* `count` waits of 20 ms or more, each beside other neighbours. */
static void locks(void)
{
    omp_init_lock(&guarded.lock);
#pragma omp parallel num_threads(2)
    REPEAT(count) {
        int is_holder = omp_get_thread_num() == 0;

        if (is_holder) {
            guarded.neighbours[0] = -i, guarded.neighbours[1] = 64 * i;
            omp_set_lock(&guarded.lock);
            usleep(20000);
        }
#pragma omp barrier
        if (is_holder) {
            while (!sleeps_on_lock(rival))
                usleep(1000);
            usleep(20000);
        } else {
            rival = gettid();
            omp_set_lock(&guarded.lock);
        }
        omp_unset_lock(&guarded.lock);
#pragma omp barrier
    }
}

int main(int argc, char **argv)
{
    const struct step steps[] = {STEP(locks), {}};
    return run_step(steps, argc, argv);
}
