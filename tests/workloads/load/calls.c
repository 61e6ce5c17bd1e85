/* Makes the calls that differ between 64-bit, 32-bit and musl programs, and reports what it saw of them.
 *
 *   calls STEP COUNT [PATH]
 *
 * It prints a line for each call that matters: a name, and the nanoseconds that the call took. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <linux/openat2.h>
#include <netdb.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#include "../need.h"

/* Older headers lack these. They are the same for 32 and 64 bits. */
enum { OPENAT2 = 437, FUTEX_WAITV = 449, FUTEX2_WAIT = 455 };
enum { SECOND = 1000000000, WAIT = SECOND / 10, LOCKED_BYTES = 1 << 18 };

struct timespec64 { int64_t seconds, nanoseconds; };

static const char BELOW_A_FILE[] = "/dev/null/file";
static const char *path;

static int64_t now(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * SECOND + time.tv_nsec;
}

/* Evaluates a condition that makes one call. The condition must hold. */
#define REPORT(name, condition)                                  \
    do {                                                         \
        int64_t began = now();                                   \
        NEED(condition);                                         \
        printf("%s %lld\n", name, (long long)(now() - began));   \
    } while (0)
#define FAILS(call, error) ((call) < 0 && errno == (error))

static void opens(void)
{
    struct open_how how = {.flags = O_RDONLY};

    REPORT("open", FAILS(syscall(SYS_open, BELOW_A_FILE, O_RDONLY), ENOTDIR));
    REPORT("creat", FAILS(syscall(SYS_creat, BELOW_A_FILE, 0600), ENOTDIR));
    REPORT("openat", FAILS(openat(AT_FDCWD, BELOW_A_FILE, O_RDONLY), ENOTDIR));
    REPORT("openat2", FAILS(syscall(OPENAT2, AT_FDCWD, BELOW_A_FILE, &how, sizeof(how)), ENOTDIR));
}

static int pipe_ends[2];

static void do_nothing(int signal) {}
static void fill_pipe(int signal) { NEED(write(pipe_ends[1], "", 1) == 1); }

/* Raises SIGALRM after 20 ms, and then again and again if `repeats`. */
static void set_alarm(void (*handler)(int), int flags, int repeats)
{
    NEED(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL));
    NEED(!setitimer(ITIMER_REAL, &(struct itimerval){{0, repeats ? 20000 : 0}, {0, 20000}}, NULL));
}

/* Each call has another way to EINTR inside the kernel. The last is restarted, so the program sees no error. */
static void interruptions(void)
{
    int epoll = epoll_create1(0);
    struct epoll_event event;
    char byte;

    NEED(!pipe(pipe_ends));
    set_alarm(do_nothing, 0, 1);
    REPORT("read", FAILS(syscall(SYS_read, pipe_ends[0], &byte, 1), EINTR));
    REPORT("epoll_wait", FAILS(syscall(SYS_epoll_wait, epoll, &event, 1, -1), EINTR));
    set_alarm(do_nothing, SA_RESTART, 1);
    REPORT("pause", FAILS(syscall(SYS_pause), EINTR));
    REPORT("nanosleep", FAILS(syscall(SYS_nanosleep, &(struct timespec){100}, NULL), EINTR));
    set_alarm(fill_pipe, SA_RESTART, 0);
    NEED(syscall(SYS_read, pipe_ends[0], &byte, 1) == 1);
}

static struct timespec64 deadline(void)
{
    int64_t end = now() + WAIT;

    return (struct timespec64){end / SECOND, end % SECOND};
}

/* Waits until the time is up, with each call that this kernel has for that. */
static void futexes(void)
{
    static uint32_t word;
    struct futex_waitv waiter = {.uaddr = (uintptr_t)&word, .flags = FUTEX_32};
    struct timespec64 end;

    REPORT("futex", FAILS(syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &(struct timespec){0, WAIT}), ETIMEDOUT));
#ifdef SYS_futex_time64
    end = (struct timespec64){0, WAIT};
    REPORT("futex_time64", FAILS(syscall(SYS_futex_time64, &word, FUTEX_WAIT, 0, &end), ETIMEDOUT));
#endif
    end = deadline();
    REPORT("futex_waitv", FAILS(syscall(FUTEX_WAITV, &waiter, 1, 0, &end, CLOCK_MONOTONIC), ETIMEDOUT));
    if (FAILS(syscall(FUTEX2_WAIT, NULL, 0L, 0L, -1, NULL, 0), ENOSYS))
        return;
    end = deadline();
    REPORT("futex_wait", FAILS(syscall(FUTEX2_WAIT, &word, 0L, 1L, FUTEX_32, &end, CLOCK_MONOTONIC), ETIMEDOUT));
}

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_rwlock_t rwlock = PTHREAD_RWLOCK_INITIALIZER;
static volatile int has_started;

static void *take_mutex(void *unused)
{
    has_started = 1;
    REPORT("mutex", !pthread_mutex_lock(&mutex));
    pthread_mutex_unlock(&mutex);
    return NULL;
}

static void *take_to_read(void *unused)
{
    has_started = 1;
    REPORT("reader", !pthread_rwlock_rdlock(&rwlock));
    pthread_rwlock_unlock(&rwlock);
    return NULL;
}

static void *take_to_write(void *unused)
{
    has_started = 1;
    REPORT("writer", !pthread_rwlock_wrlock(&rwlock));
    pthread_rwlock_unlock(&rwlock);
    return NULL;
}

/* Starts a thread that wants a lock which the caller holds, and lets it wait. */
static pthread_t keep_waiting(void *(*rival)(void *))
{
    pthread_t thread;

    has_started = 0;
    NEED(!pthread_create(&thread, NULL, rival, NULL));
    while (!has_started)
        usleep(1000);
    usleep(2 * WAIT / 1000);
    return thread;
}

static void mutexes(void)
{
    NEED(!pthread_mutex_lock(&mutex));
    pthread_t rival = keep_waiting(take_mutex);
    NEED(!pthread_mutex_unlock(&mutex) && !pthread_join(rival, NULL));
}

static void rwlocks(void)
{
    NEED(!pthread_rwlock_wrlock(&rwlock));
    pthread_t rival = keep_waiting(take_to_read);
    NEED(!pthread_rwlock_unlock(&rwlock) && !pthread_join(rival, NULL));
    NEED(!pthread_rwlock_wrlock(&rwlock));
    rival = keep_waiting(take_to_write);
    NEED(!pthread_rwlock_unlock(&rwlock) && !pthread_join(rival, NULL));
    NEED(!pthread_rwlock_rdlock(&rwlock));
    rival = keep_waiting(take_to_write);
    NEED(!pthread_rwlock_unlock(&rwlock) && !pthread_join(rival, NULL));
}

static struct timespec soon(void)
{
    struct timespec time;

    clock_gettime(CLOCK_REALTIME, &time);
    time.tv_nsec += WAIT / 5;
    return (struct timespec){time.tv_sec + time.tv_nsec / SECOND, time.tv_nsec % SECOND};
}

/* Waits for work that never comes, as an idle thread of a pool does. */
static void idling(void)
{
    static pthread_cond_t condition = PTHREAD_COND_INITIALIZER;
    struct timespec end = soon();
    sem_t semaphore;

    NEED(!pthread_mutex_lock(&mutex));
    REPORT("condition", pthread_cond_timedwait(&condition, &mutex, &end) == ETIMEDOUT);
    NEED(!pthread_mutex_unlock(&mutex) && !sem_init(&semaphore, 0, 0));
    end = soon();
    REPORT("semaphore", FAILS(sem_timedwait(&semaphore, &end), ETIMEDOUT));
}

static void syncs(void)
{
    int file = open(path, O_WRONLY | O_CREAT | O_APPEND, 0600);

    NEED(write(file, "1", 1) == 1);
    REPORT("fsync", !fsync(file));
    NEED(write(file, "2", 1) == 1);
    REPORT("fdatasync", !fdatasync(file));
    close(file);
}

/* Locks a file's pages into memory, when none of them is in the page cache. */
static void locked_pages(void)
{
    int file = open(path, O_RDONLY);

    NEED(!posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED));
    void *pages = mmap(NULL, LOCKED_BYTES, PROT_READ, MAP_SHARED, file, 0);
    NEED(!madvise(pages, LOCKED_BYTES, MADV_RANDOM));
    REPORT("mlock", !mlock(pages, LOCKED_BYTES));
    NEED(!munmap(pages, LOCKED_BYTES) && !close(file));
}

/* Neither asks a name server. */
static void lookups(void)
{
    struct addrinfo numeric = {.ai_flags = AI_NUMERICHOST, .ai_family = AF_INET}, *found;

    REPORT("found", !getaddrinfo("127.0.0.1", NULL, &numeric, &found));
    freeaddrinfo(found);
    REPORT("not_found", getaddrinfo("no address", NULL, &numeric, &found) == EAI_NONAME);
}

#define STEP(function) {#function, function}
static const struct { const char *name; void (*run)(void); } STEPS[] = {
    STEP(opens), STEP(interruptions), STEP(futexes), STEP(mutexes), STEP(rwlocks), STEP(idling), STEP(syncs),
    STEP(locked_pages), STEP(lookups), {},
};

int main(int argc, char **argv)
{
    int step = 0;

    NEED(argc >= 3);
    path = argv[3];
    while (STEPS[step].name && strcmp(STEPS[step].name, argv[1]))
        step++;
    NEED(STEPS[step].name);
    for (int round = 0; round < atoi(argv[2]); round++)
        STEPS[step].run();
}
