/* Makes the kernel skip and preempt programs, with many more busy threads than CPUs.
 *
 *   crowd ROUNDS
 *
 * Each "crowd-sleeper" calls nanosleep ROUNDS times with a long pause in between, so a call that is timed from an
 * earlier one's start stands out. Each "crowd-caller" calls it without rest, and fails at once. Each "mapper" looks
 * into a BPF map, during which the kernel holds off kprobes and tracepoints. The first thread sets off alarms.
 * It prints JSON: the number of all calls and of alarms, and each sleeper's calls as [thread, from, to]. */
#define _GNU_SOURCE
#include <linux/bpf.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#include "need.h"

enum { SLEEPERS = 8, CALLERS = 8, MAPPERS = 2, PAUSE_MS = 10, VALUE_SIZE = 4096 };

static struct call { long thread, from, to; } *timed;
static long rounds, calls, sleepers_done;
static int map;

static long now(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int goes_on(void) { return __atomic_load_n(&sleepers_done, __ATOMIC_RELAXED) < SLEEPERS; }

static void *sleeper(void *number)
{
    prctl(PR_SET_NAME, "crowd-sleeper");
    for (struct call *call = timed + (long)number * rounds, *end = call + rounds; call < end; call++) {
        call->thread = gettid();
        call->from = now();
        NEED(!syscall(SYS_nanosleep, &(struct timespec){0, 1000000}, NULL));
        call->to = now();
        poll(NULL, 0, PAUSE_MS);
    }
    __sync_fetch_and_add(&calls, rounds);
    __sync_fetch_and_add(&sleepers_done, 1);
    return NULL;
}

static void *caller(void *unused)
{
    long made = 0;

    prctl(PR_SET_NAME, "crowd-caller");
    for (; goes_on(); made++)
        syscall(SYS_nanosleep, &(struct timespec){0, -1}, NULL);
    __sync_fetch_and_add(&calls, made);
    return NULL;
}

static void *mapper(void *unused)
{
    char value[VALUE_SIZE];
    int key = 0;
    union bpf_attr lookup = {.map_fd = map, .key = (long)&key, .value = (long)value};

    prctl(PR_SET_NAME, "mapper");
    while (goes_on())
        NEED(!syscall(SYS_bpf, BPF_MAP_LOOKUP_ELEM, &lookup, sizeof(lookup)));
    return NULL;
}

int main(int argc, char **argv)
{
    union bpf_attr array = {.map_type = BPF_MAP_TYPE_ARRAY, .key_size = 4, .value_size = VALUE_SIZE, .max_entries = 1};
    pthread_t threads[SLEEPERS + CALLERS + MAPPERS];
    sigset_t alarm;
    long alarms = 0;

    NEED(argc == 2 && (rounds = atol(argv[1])) > 0);
    NEED((timed = calloc(SLEEPERS * rounds, sizeof(*timed))));
    NEED((map = syscall(SYS_bpf, BPF_MAP_CREATE, &array, sizeof(array))) >= 0);
    sigemptyset(&alarm);
    sigaddset(&alarm, SIGALRM);
    sigprocmask(SIG_BLOCK, &alarm, NULL);
    for (long n = 0; n < SLEEPERS + CALLERS + MAPPERS; n++)
        NEED(!pthread_create(&threads[n], NULL, n < SLEEPERS ? sleeper : n < SLEEPERS + CALLERS ? caller : mapper, (void *)n));
    for (; goes_on(); alarms++) {
        NEED(!setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 1000}}, NULL));
        NEED(sigwaitinfo(&alarm, NULL) == SIGALRM);
    }
    for (long n = 0; n < SLEEPERS + CALLERS + MAPPERS; n++)
        pthread_join(threads[n], NULL);

    printf("{\"calls\": %ld, \"alarms\": %ld, \"timed\": [", calls, alarms);
    for (long n = 0; n < SLEEPERS * rounds; n++)
        printf("%s[%ld, %ld, %ld]", n ? ", " : "", timed[n].thread, timed[n].from, timed[n].to);
    puts("]}");
    return 0;
}
