/* Holds and gives back things as its standard input says, one command on each line. It answers each with a line.
 * `take` and `give` are a pool of its own, and the commands of the heap use the C library's allocator. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifndef sigev_notify_thread_id
#define sigev_notify_thread_id _sigev_un._tid
#endif
#define KEEP __attribute__((noipa))
enum { THREADS = 4, SIGNAL_STACK_BYTES = 1 << 16 };

static volatile long seen;
static void *volatile block;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char **arguments;

KEEP long take(long id, long size) { return seen = id; }
KEEP void give(long id) { seen = id; }
KEEP void first(long id, long size) { seen = take(id, size) + 1; }
KEEP void second(long id, long size) { seen = take(id, size) + 1; }

static void *churn(void *number)
{
    for (long turn = 0; turn < 3000; turn++) {
        long id = 1000000 * ((long)number + 1) + turn;

        first(id, 8);
        if (turn % 100)
            give(id);
    }
    return 0;
}

/* The heap. Each function keeps the number of bytes in its comment. */

/* 1000 */
KEEP void by_malloc(void) { block = malloc(1000); }
/* 600 */
KEEP void by_calloc(void) { block = calloc(20, 30); }
/* 5000 */
KEEP void by_realloc(void) { block = realloc(0, 10), block = realloc(block, 20), block = realloc(block, 5000); }
/* 770 */
KEEP void by_reallocarray(void) { block = reallocarray(0, 7, 11), block = reallocarray(block, 70, 11); }
/* 300 + 400 */
KEEP void by_posix_memalign(void)
{
    void *small, *large, *refused = &small;

    seen = posix_memalign(&small, 8, 300) + posix_memalign(&large, 4096, 400) + posix_memalign(&refused, 3, 9);
}
/* 128 + 50 + 60 */
KEEP void by_alignment(void) { block = aligned_alloc(64, 128), block = memalign(256, 50), block = valloc(60); }
/* 3 << 20, which the allocator maps by itself */
KEEP void by_mapping(void) { block = malloc(1 << 20), block = realloc(block, 3 << 20); }
/* 40 */
KEEP void by_failure(void)
{
    volatile size_t too_much = SIZE_MAX / 2;

    block = malloc(40), block = realloc(block, too_much), block = malloc(too_much), block = calloc(too_much, 8);
}
/* 0 */
KEEP void by_nothing(void)
{
    block = malloc(50000), free(block), free(block = 0);
    block = malloc(77), free(block = realloc(block, 0));
}

/* Waits and calls of about 100 ms. */

static long clock_of(clockid_t clock)
{
    struct timespec now;

    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static void spin_for(clockid_t clock, long nanoseconds)
{
    for (long end = clock_of(clock) + nanoseconds; clock_of(clock) < end;)
        seen++;
}

KEEP void spins(void) { spin_for(CLOCK_MONOTONIC, 100000000), seen++; }
KEEP void sleeps(void) { usleep(100000), seen++; }
KEEP void shares(void) { spin_for(CLOCK_THREAD_CPUTIME_ID, 50000000), seen++; }
KEEP void mixes(void)
{
    for (int turn = 0; turn < 50; turn++)
        spin_for(CLOCK_THREAD_CPUTIME_ID, 500000), usleep(1500);
}

static volatile int is_rival_wanted;

static void *rival(void *unused)
{
    while (is_rival_wanted)
        ;
    return 0;
}

/* Prints what the kernel says of a call: its nanoseconds in all, on a CPU, and waiting for one. */
static void timed(void (*call)(void), int has_rival)
{
    long ran, waited[2], began;
    pthread_t other;
    cpu_set_t one;
    char text[128] = "";
    int statistics = open("/proc/thread-self/schedstat", O_RDONLY);

    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    if ((is_rival_wanted = has_rival))
        sched_setaffinity(0, sizeof(one), &one), pthread_create(&other, 0, rival, 0);
    seen = pread(statistics, text, sizeof(text) - 1, 0), sscanf(text, "%*d %ld", &waited[0]);
    began = clock_of(CLOCK_MONOTONIC), ran = clock_of(CLOCK_THREAD_CPUTIME_ID);
    call();
    ran = clock_of(CLOCK_THREAD_CPUTIME_ID) - ran, began = clock_of(CLOCK_MONOTONIC) - began;
    seen = pread(statistics, text, sizeof(text) - 1, 0), sscanf(text, "%*d %ld", &waited[1]);
    is_rival_wanted = 0;
    if (has_rival)
        pthread_join(other, 0);
    close(statistics);
    printf("%ld %ld %ld", began, ran, waited[1] - waited[0]);
}

KEEP void wait_for_lock(void) { pthread_mutex_lock(&lock), pthread_mutex_unlock(&lock), seen++; }
/* Its frame has no fixed size, so only the frame pointer leads past it. */
KEEP void update(long kind)
{
    volatile char *room = __builtin_alloca(64 + kind);

    wait_for_lock();
    *room = 1;
}
static void *updater(void *kind) { return update((long)kind), (void *)seen; }
static void *giver(void *id) { return give((long)id), (void *)seen; }

static long created;

KEEP void write_to(long file) { seen = write(file, "x", 1); }
static void *writer(void *file) { return write_to((long)file), (void *)seen; }

/* Requests on a socket that idles for a while before each, and takes 20 ms to answer it. */
static void serve(long requests)
{
    int ends[2];
    char byte;

    socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
    if (!fork()) {
        for (long turn = 0; turn < requests; turn++)
            usleep(300000), seen = write(ends[1], "?", 1), seen = read(ends[1], &byte, 1);
        _exit(0);
    }
    close(ends[1]);
    while (recv(ends[0], &byte, 1, 0) > 0)
        usleep(20000), send(ends[0], "!", 1, 0);
    close(ends[0]);
    wait(0);
}

static void in_threads(void *(*run)(void *), long count, long argument, int waits)
{
    pthread_t threads[THREADS];

    for (long each = 0; each < count; each++)
        pthread_create(&threads[each], 0, run, (void *)(argument + each));
    for (long each = 0; waits && each < count; each++)
        pthread_join(threads[each], 0);
}

/* Allocates until a signal's handler, which maps memory on a stack above the thread's own, has run often. */
static volatile int signals;
static void maps_memory(int number)
{
    munmap(mmap(0, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096);
    signals++;
}
static void *interrupted(void *stack)
{
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGALRM};
    timer_t timer;

    event.sigev_notify_thread_id = gettid();
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = SIGNAL_STACK_BYTES}, 0);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = maps_memory, .sa_flags = SA_ONSTACK}, 0);
    timer_create(CLOCK_MONOTONIC, &event, &timer);
    timer_settime(timer, 0, &(struct itimerspec){{0, 1000000}, {0, 1000000}}, 0);
    while (signals < 1000)
        free(block = malloc(5000));
    return timer_delete(timer), (void *)0;
}

/* Opens descriptors in a table of its own, and closes one there that the process keeps. */
static void *in_own_table(void *descriptor)
{
    seen = unshare(CLONE_FILES) + pipe((int[2]){0}) + close((long)descriptor);
    return 0;
}

static void *execs(void *unused) { return puts(""), fflush(stdout), execv(arguments[0], arguments), (void *)0; }

static void carry_out(const char *command, const char *text, long a, long b, long c)
{
#define IS(name) !strcmp(command, name)
    if (IS("first") || IS("second"))
        for (long id = a; id < a + (c ?: 1); id++)
            (IS("first") ? first : second)(id, b);
    if (IS("give"))
        for (long id = a; id < a + (b ?: 1); id++)
            give(id);
    if (IS("give_elsewhere"))
        in_threads(giver, 1, a, 1);
    if (IS("churn"))
        in_threads(churn, THREADS, 0, 1);
    if (IS("child_gives") && (fork() ? wait(0) < 0 : 1))
        give(a), _exit(0);
    if (IS("exec"))
        execs(0);
    if (IS("exec_in_thread"))
        in_threads(execs, 1, 0, 1);
    if (IS("heap"))
        for (long turn = 0; turn < a; turn++) {
            by_malloc(), by_calloc(), by_realloc(), by_reallocarray(), by_posix_memalign(), by_alignment();
            by_mapping(), by_failure(), by_nothing();
        }
    if (IS("signals"))
        in_threads(interrupted, 1, (long)__builtin_alloca(SIGNAL_STACK_BYTES), 1);
    if (IS("own_table"))
        in_threads(in_own_table, 1, a, 1);
    if (IS("spins") || IS("sleeps") || IS("shares") || IS("mixes"))
        timed(IS("spins") ? spins : IS("sleeps") ? sleeps : IS("shares") ? shares : mixes, IS("shares"));
    if (IS("lock"))
        pthread_mutex_lock(&lock), in_threads(updater, 1, a, 0);
    if (IS("unlock"))
        pthread_mutex_unlock(&lock);
    if (IS("create"))
        created = open(text, O_WRONLY | O_CREAT, 0600);
    if (IS("write"))
        in_threads(writer, 1, created, 0);
    if (IS("serve"))
        serve(a);
    if (IS("open"))
        for (long turn = 0; turn < a; turn++)
            printf("%d ", open("/dev/null", O_RDONLY));
    if (IS("pipe"))
        seen = pipe((int[2]){0});
    if (IS("dup"))
        seen = dup(a);
    if (IS("dup2"))
        seen = dup2(a, b);
    if (IS("close"))
        close(a);
    if (IS("close_range"))
        syscall(SYS_close_range, a, b, 0);
}

int main(int count, char **given)
{
    static char line[512], input[512], output[512];

    arguments = given;
    setvbuf(stdin, input, _IOLBF, sizeof(input));
    setvbuf(stdout, output, _IOLBF, sizeof(output));
    while (fgets(line, sizeof(line), stdin)) {
        char command[32] = "", text[400] = "";
        long a = 0, b = 0, c = 0;

        sscanf(line, "%31s %399s", command, text);
        sscanf(line, "%*s %ld %ld %ld", &a, &b, &c);
        carry_out(command, text, a, b, c);
        puts("");
    }
    return 0;
}
