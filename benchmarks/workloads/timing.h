/* What the workloads that time their own calls share. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* In nanoseconds. */
static inline long now(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

/* The result of a call, unless that has failed. Then the program ends. */
static inline int checked(int result, const char *what)
{
    if (result < 0) {
        perror(what);
        exit(1);
    }
    return result;
}
