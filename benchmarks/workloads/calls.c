/* Functions for uprobes, and four ways to call them.
 *
 *   calls each FUNCTIONS KEYS       site0(0) .. site0(KEYS - 1), then site1 likewise, and so on
 *   calls paced RATE COUNT          site0, RATE times per second; prints the seconds that it took
 *   calls timed TURNS N             N calls of site0 per turn; prints the nanoseconds of a call in the best turn
 *   calls race TURNS N              in each turn, two CPUs call site0 N times at once;
 *                                   prints in how many turns they really ran together */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define SITES(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) \
    X(10) X(11) X(12) X(13) X(14) X(15) X(16) X(17) X(18) X(19)
/* The kernel emulates a no-op, or on recent x86 turns one of five bytes into a call: less noise than a step. */
#ifdef __x86_64__
#define NO_OP ".byte 0x0f, 0x1f, 0x44, 0x00, 0x00"
#else
#define NO_OP "nop"
#endif
#define DEFINE(n) __attribute__((noipa, aligned(64))) void site##n(long key) { asm volatile(NO_OP); }
#define NAME(n) site##n,

SITES(DEFINE)
static void (*const sites[])(long) = { SITES(NAME) };
static long numbers[2], together;
static pthread_barrier_t meeting;

static long nanoseconds(clockid_t clock)
{
    struct timespec time;

    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void each(long functions, long keys)
{
    for (long function = 0; function < functions; function++)
        for (long key = 0; key < keys; key++)
            sites[function](key);
}

/* A burst each millisecond. After a delay it does not catch up, so the rate is never above the one asked for. */
static void paced(long rate, long count)
{
    long began = nanoseconds(CLOCK_MONOTONIC), due = began;

    for (long done = 0; done < count;) {
        for (long burst = rate / 1000; burst > 0 && done < count; burst--)
            site0(done++);
        long now = nanoseconds(CLOCK_MONOTONIC);

        due = (now > due + 2000000 ? now - 1000000 : due) + 1000000;
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){ due / 1000000000, due % 1000000000 }, NULL);
    }
    printf("%f\n", (nanoseconds(CLOCK_MONOTONIC) - began) / 1e9);
}

static void timed(long turns, long calls)
{
    long best = -1;

    while (turns--) {
        long began = nanoseconds(CLOCK_MONOTONIC);

        each(1, calls);
        long took = nanoseconds(CLOCK_MONOTONIC) - began;

        if (best < 0 || took < best)
            best = took;
    }
    printf("%f\n", (double)best / calls);
}

static void *race(void *argument)
{
    static struct { long began, ended, cpu; } spans[2];
    long me = (long)argument, turns = numbers[0], calls = numbers[1];

    for (long turn = 0; turn < turns; turn++) {
        pthread_barrier_wait(&meeting);
        long began = nanoseconds(CLOCK_MONOTONIC), cpu = nanoseconds(CLOCK_THREAD_CPUTIME_ID);

        for (long call = 0; call < calls; call++)
            site0(0);
        spans[me].cpu = nanoseconds(CLOCK_THREAD_CPUTIME_ID) - cpu;
        spans[me].began = began;
        spans[me].ended = nanoseconds(CLOCK_MONOTONIC);
        pthread_barrier_wait(&meeting);
        if (me)
            continue;
        /* A turn counts only if both threads were on their CPUs for nearly all of it. */
        long first = spans[0].began < spans[1].began ? spans[0].began : spans[1].began;
        long last = spans[0].ended > spans[1].ended ? spans[0].ended : spans[1].ended;
        double mean = (spans[0].cpu + spans[1].cpu) / 2.0;

        together += mean > 0.9 * (last - first);
    }
    return NULL;
}

static int race_on_two_cpus(void)
{
    cpu_set_t allowed, one;
    pthread_t threads[2];
    pthread_attr_t attributes;

    if (sched_getaffinity(0, sizeof(allowed), &allowed) || CPU_COUNT(&allowed) < 2) {
        fputs("calls: a race needs two CPUs\n", stderr);
        return 1;
    }
    pthread_barrier_init(&meeting, NULL, 2);
    pthread_attr_init(&attributes);
    for (long n = 0, cpu = 0; n < 2; cpu++) {
        if (!CPU_ISSET(cpu, &allowed))
            continue;
        CPU_ZERO(&one);
        CPU_SET(cpu, &one);
        pthread_attr_setaffinity_np(&attributes, sizeof(one), &one);
        if (pthread_create(&threads[n], &attributes, race, (void *)n))
            return 1;
        n++;
    }
    if (pthread_join(threads[0], NULL) || pthread_join(threads[1], NULL))
        return 1;
    printf("%ld\n", together);
    return 0;
}

int main(int argc, char **argv)
{
    if (argc != 4)
        return 2;
    for (int n = 2; n < argc; n++)
        numbers[n - 2] = atol(argv[n]);
    if (!strcmp(argv[1], "race"))
        return race_on_two_cpus();
    if (!strcmp(argv[1], "timed"))
        timed(numbers[0], numbers[1]);
    else
        (strcmp(argv[1], "each") ? paced : each)(numbers[0], numbers[1]);
    return 0;
}
