/* Times a system call, for a guest in which one nanosecond is one instruction.
 *
 *   syscalls getppid|getsid PASSES
 *
 * A pass is 1,000 calls. getsid is given 1,000 scattered ids that no process has, the same in each pass.
 * Prints a line a pass: the time of each run of 100 calls, so that those with an interrupt can be told apart. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "timing.h"

enum { RUNS = 10, CALLS = 100 };

int main(int argc, char **argv)
{
    static long ids[RUNS][CALLS];

    if (argc != 3)
        return 2;
    long number = strcmp(argv[1], "getsid") ? SYS_getppid : SYS_getsid;

    if (sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){ .sched_priority = 1 })) {
        perror("sched_setscheduler");
        return 1;
    }
    for (int run = 0; run < RUNS; run++)
        for (int call = 0; call < CALLS; call++)
            ids[run][call] = random() | 1 << 30;
    for (int pass = atoi(argv[2]); pass > 0; pass--) {
        for (int run = 0; run < RUNS; run++) {
            long began = now();

            for (int call = 0; call < CALLS; call++)
                syscall(number, ids[run][call]);
            printf("%ld ", now() - began);
        }
        putchar('\n');
    }
    return 0;
}
