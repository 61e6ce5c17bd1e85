/* tangle RATE CALLS: calls leaf() so often per second, by 4,096 paths of 19 frames and about 5 KiB of stack. */
#include <stdlib.h>
#include <time.h>

#define KEPT __attribute__((noipa))
enum { DEPTH = 14, PATHS = 4096 };

KEPT void leaf(void) { asm volatile(""); }

static void (*const turns[4])(int, unsigned);
#define TURN(name) \
    KEPT static void name(int depth, unsigned path) \
    { \
        volatile char room[320]; \
        room[0] = 0; \
        depth ? turns[path % 4](depth - 1, path / 4) : leaf(); \
        (void)room[0]; \
    }
TURN(north) TURN(east) TURN(south) TURN(west)
static void (*const turns[4])(int, unsigned) = {north, east, south, west};

int main(int argc, char **argv)
{
    long rate = atol(argv[1]), calls = atol(argv[2]), burst = rate / 100;

    for (long made = 1; made <= calls; made++) {
        north(DEPTH - 1, rand() % PATHS);
        if (made % burst == 0)
            nanosleep(&(struct timespec){0, 10000000}, NULL);
    }
}
