/* Functions whose first instruction cannot count their calls, or whose returns are hard to see. For x86-64.
 * It ends with status 0 only if each gave the right result. */
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#define KEEP __attribute__((noipa))
#define FUNCTION(name, code) asm(".text; .globl " #name "; .type " #name ", @function; " #name ":" code "; .size " #name ", . - " #name)

/* The kernel rejects the first instruction of these, or would run it wrongly or count it at each round. */
void locked(int *counter);
FUNCTION(locked, "lock incl (%rdi); ret");
long exchanges(long a, long b, long c, long d, long e);
FUNCTION(exchanges, ".byte 0x49, 0x90; ret"); /* xchg %rax, %r8 */
void fills(char *to, long b, long c, long count);
FUNCTION(fills, "rep stosb; ret");
unsigned long flags(void);
FUNCTION(flags, "pushf; pop %rax; ret");

/* Loops at the entry: with one way out, with two of which one leads into the other, and with none that can be probed. */
long halves(long number, long kept);
FUNCTION(halves, "1: shr %rdi; cmp $1, %rdi; ja 1b; mov %rdi, %rax; ret");
long searches(long number);
FUNCTION(searches, "1: dec %rdi; jz 3f; cmp $5, %rdi; jne 1b; inc %rdi; 3: mov %rdi, %rax; ret");
long spins(long number);
FUNCTION(spins, "1: dec %rdi; jz exchanges; jmp 1b");

static jmp_buf escape;
static int fails(int number) { if (number % 10 == 9) longjmp(escape, 1); return number; }
int (*volatile handler)(int) = fails;

/* These end by jumping through a pointer or into the C library. Only the last one's address is taken. */
static KEEP int dispatch(int number) { return handler(number); }
static KEEP int relays(int number) { return dispatch(number + 10); }
static KEEP size_t measures(const char *text) { return strlen(text); }
static KEEP int escapes(int number) { return handler(number); }
int (*volatile stored)(int) = escapes;

/* A logger that looks at its caller. */
extern char __executable_start[], etext[];
KEEP int is_called_from_here(void)
{
    char *caller = __builtin_return_address(0);
    return __executable_start < caller && caller < etext;
}

int main(void)
{
    static int counter, right;
    static char room[40];
    for (volatile int i = 0; i < 20; i++) {
        locked(&counter), fills(room, 0, 0, sizeof room), spins(3);
        right += exchanges(0, 0, 0, 0, 77) == 77 && !(flags() & 0x100) && halves(1024, 7) == 1;
        right += searches(i + 1) == (i < 5 ? 0 : 6) && measures("pear") == 4 && is_called_from_here();
        if (!setjmp(escape))
            right += dispatch(i) == i && relays(0) == 10 && stored(0) == 0;
    }
    return counter != 20 || right != 58;
}
