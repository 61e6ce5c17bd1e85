/* Makes one thread's uprobe run in the middle of another's, on a kernel that preempts its own code.
 *
 *   preempted CALLS
 *
 * Two threads share a CPU, and each calls `named` with its own name. "steady" does so without rest. "urgent" has
 * real-time priority, and wakes up for each of its CALLS. It prints JSON: the number of calls by name. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "need.h"

enum { PAUSE_NS = 500000 };

static long urgent_calls, urgent_is_done;

__attribute__((noipa)) void named(const char *name)
{
    __asm__ volatile("nop" : : "r"(name));
}

static void *urgent(void *unused)
{
    /* On the stack, so that it is in memory when a probe reads it. */
    char name[] = "urgent";

    NEED(!sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1}));
    for (long n = 0; n < urgent_calls; n++) {
        nanosleep(&(struct timespec){0, PAUSE_NS}, NULL);
        named(name);
    }
    __atomic_store_n(&urgent_is_done, 1, __ATOMIC_RELAXED);
    return NULL;
}

int main(int argc, char **argv)
{
    char name[] = "steady";
    cpu_set_t one_cpu;
    pthread_t thread;
    long steady_calls = 0;

    NEED(argc == 2 && (urgent_calls = atol(argv[1])) > 0);
    CPU_ZERO(&one_cpu);
    CPU_SET(sched_getcpu(), &one_cpu);
    NEED(!sched_setaffinity(0, sizeof(one_cpu), &one_cpu));
    NEED(!pthread_create(&thread, NULL, urgent, NULL));
    for (; !__atomic_load_n(&urgent_is_done, __ATOMIC_RELAXED); steady_calls++)
        named(name);
    pthread_join(thread, NULL);

    printf("{\"steady\": %ld, \"urgent\": %ld}\n", steady_calls, urgent_calls);
    return 0;
}
