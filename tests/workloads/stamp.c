/* A library that Python and Java call, so that a probe can take their stacks. Each hit has a number. */

__attribute__((noipa)) void stamp(long number) { __asm__ volatile("nop"); }

/* Calls back, so that a native frame lies between two of the caller's. */
void relay(void (*function)(void))
{
    function();
    __asm__ volatile("");
}

void Java_Tracebacks_stamp(void *environment, void *class, long number)
{
    if (number)
        stamp(number);
    __asm__ volatile("");
}
