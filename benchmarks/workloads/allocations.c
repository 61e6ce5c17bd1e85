/* Allocates as its standard input says, eight calls deep, and answers each line with one.
 *
 *   pairs N    allocates and frees N blocks; prints the nanoseconds that it took
 *   keep N     allocates N blocks of 24 bytes, and keeps them */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static void *volatile block;

__attribute__((noipa)) static long nested(int depth, int keeps)
{
    if (depth)
        return nested(depth - 1, keeps) * 3 + (long)block;
    block = malloc(24);
    if (!keeps)
        free(block);
    return 0;
}

static long nanoseconds(void)
{
    struct timespec time;

    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

int main(void)
{
    char command[16];
    long count;

    while (scanf("%15s %ld", command, &count) == 2) {
        long began = nanoseconds();

        for (int keeps = !strcmp(command, "keep"); count; count--)
            nested(7, keeps);
        printf("%ld\n", nanoseconds() - began);
        fflush(stdout);
    }
    return 0;
}
