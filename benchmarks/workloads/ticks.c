/* A library to preload. It has a program call tick() after every 4 ms of CPU time, from wherever it is. */

#include <signal.h>
#include <stddef.h>
#include <sys/time.h>

__attribute__((noipa)) void tick(void) { __asm__ volatile("nop"); }

static void on_timer(int number)
{
    tick();
    __asm__ volatile("");
}

__attribute__((constructor)) static void start_timer(void)
{
    struct sigaction action = {.sa_handler = on_timer, .sa_flags = SA_RESTART};
    struct itimerval period = {{0, 4000}, {0, 4000}};

    sigaction(SIGPROF, &action, NULL);
    setitimer(ITIMER_PROF, &period, NULL);
}
