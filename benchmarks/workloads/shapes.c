/* Functions that begin and end as compiled ones do, unlike those of calls.c, which begin with a no-op.
 *
 *   shapes FUNCTION TURNS N         N calls per turn; prints the nanoseconds of a call in the best turn */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "timing.h"

#define WHOLE __attribute__((noipa, aligned(64)))

WHOLE static long helper(long number) { return number + 1; }

/* It needs its argument after the call, so it begins by saving a register. */
WHOLE long framed(long number) { return helper(number) * number; }

WHOLE long leaf(long number) { return 3 * number + 1; }

int main(int argc, char **argv)
{
    if (argc != 4)
        return 2;
    long (*function)(long) = strcmp(argv[1], "leaf") ? framed : leaf;
    long calls = atol(argv[3]), best = -1;

    for (long turns = atol(argv[2]); turns; turns--) {
        long began = now();

        for (long call = 0; call < calls; call++)
            function(call);
        long took = now() - began;

        if (best < 0 || took < best)
            best = took;
    }
    printf("%f\n", (double)best / calls);
    return 0;
}
