/* The less usual ways in which what a bundled probe counts can happen, and things that only look like it.
 *
 *   ways CGROUP STEP COUNT [PATH]
 *
 * A step prints what it has done, where that depends on the machine or on the kernel. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/io_uring.h>
#include <linux/openat2.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>

#include "steps.h"

/* On x86-64, a program can make the system calls of 32-bit ones. */
#ifdef __x86_64__
enum { HAS_32_BITS = 1, LOW_ADDRESS = MAP_32BIT };
static int call_of_32_bits(long number, long first, long second)
{
    asm volatile("int $0x80" : "+a"(number) : "b"(first), "c"(second), "d"(0) : "memory", "r8", "r9", "r10", "r11");
    return number;
}
#else
enum { HAS_32_BITS = 0, LOW_ADDRESS = 0 };
static int call_of_32_bits(long number, long first, long second) { abort(); }
#endif
enum { OPEN_32 = 5, GETPPID_32 = 64, SOCKETCALL_32 = 102, FSYNC_32 = 118, BIND_CALL = 2, LISTEN_CALL = 4 };

static void *memory(size_t size, int flags, int fd, off_t offset)
{
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, fd, offset);

    NEED(start != MAP_FAILED);
    return start;
}

/* Carries out one request on a ring of its own, and returns the result. */
static int through_io_uring(struct io_uring_sqe request)
{
    struct io_uring_params at = {};
    int ring = syscall(SYS_io_uring_setup, 1, &at);
    char *queues = memory(PAGE, MAP_SHARED, ring, IORING_OFF_SQ_RING);

    *(struct io_uring_sqe *)memory(PAGE, MAP_SHARED, ring, IORING_OFF_SQES) = request;
    *(unsigned *)(queues + at.sq_off.tail) = 1;
    while (!*(volatile unsigned *)(queues + at.cq_off.tail))
        syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0);
    return ((struct io_uring_cqe *)(queues + at.cq_off.cqes))->res;
}

/* Opens that fail with ENOTDIR in each way, and one that finds no free descriptor. Prints the number of ways. */
static void opens(void)
{
    char *name = strcpy(memory(PAGE, MAP_PRIVATE | MAP_ANONYMOUS | LOW_ADDRESS, -1, 0), "/dev/null/file");

    REPEAT(count) {
        NEED(syscall(SYS_openat2, AT_FDCWD, name, &(struct open_how){}, sizeof(struct open_how)) < 0);
        NEED(creat(name, 0600) < 0 && errno == ENOTDIR);
        NEED(through_io_uring((struct io_uring_sqe){IORING_OP_OPENAT, .addr = (long)name}) == -ENOTDIR);
        NEED(!HAS_32_BITS || call_of_32_bits(OPEN_32, (long)name, 0) == -ENOTDIR);
    }
    NEED(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, 3}) && open("/", O_RDONLY) < 0 && errno == EMFILE);
    printf("%d\n", 3 + HAS_32_BITS);
}

/* `count` of fdatasync through io_uring. Prints how many of fsync there were. */
static void syncs(void)
{
    int fd = open(path, O_RDWR | O_CREAT, 0600);

    REPEAT(count) {
        NEED(!through_io_uring((struct io_uring_sqe){IORING_OP_FSYNC, .fd = fd}));
        NEED(!through_io_uring((struct io_uring_sqe){IORING_OP_FSYNC, .fd = fd, .fsync_flags = IORING_FSYNC_DATASYNC}));
        NEED(!HAS_32_BITS || !call_of_32_bits(FSYNC_32, fd, 0));
    }
    printf("%d\n", count * (1 + HAS_32_BITS));
}

/* `count` calls each of getppid, and of fsync and listen on descriptor 77, in each width. Prints the number of widths. */
static void both_widths(void)
{
    int *arguments = memory(PAGE, MAP_PRIVATE | MAP_ANONYMOUS | LOW_ADDRESS, -1, 0);

    arguments[0] = 77;
    REPEAT(count) {
        NEED(syscall(SYS_getppid) > 0 && fsync(77) < 0 && listen(77, 0) < 0);
        NEED(!HAS_32_BITS || call_of_32_bits(SOCKETCALL_32, LISTEN_CALL, (long)arguments) == -EBADF);
        NEED(!HAS_32_BITS || call_of_32_bits(SOCKETCALL_32, BIND_CALL, (long)arguments) == -EBADF);
        NEED(!HAS_32_BITS || (call_of_32_bits(GETPPID_32, 0, 0) > 0 && call_of_32_bits(FSYNC_32, 77, 0) == -EBADF));
    }
    printf("%d\n", 1 + HAS_32_BITS);
}

static sigjmp_buf recovery;
static void recover(int signal) { siglongjmp(recovery, 1); }
static void ignore(int signal) {}
static void *crash(void *unused) { return (void *)(long)(*(volatile int *)unused = 1); }

/* `count` faults that are handled, and then one process in which several threads crash. */
static void faults(void)
{
    static volatile int handled;
    pthread_t thread;

    prctl(PR_SET_DUMPABLE, 0);
    signal(SIGSEGV, recover);
    while (!sigsetjmp(recovery, 1) || ++handled < count)
        crash(NULL);
    signal(SIGSEGV, SIG_DFL);
    pid_t child = fork();
    if (!child) {
        REPEAT(3) pthread_create(&thread, NULL, crash, NULL);
        crash(NULL);
    }
    NEED(reap(child) == SIGSEGV);
}

/* `count` reads that a signal ends with EINTR. Each has been restarted by an earlier signal. */
static void stop_restarting(int signal) { sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL); }
static void interruptions(void)
{
    int ends[2];

    NEED(!pipe(ends));
    REPEAT(count) {
        sigaction(SIGALRM, &(struct sigaction){.sa_handler = stop_restarting, .sa_flags = SA_RESTART}, NULL);
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20000}}, NULL);
        NEED(read(ends[0], page, 1) < 0 && errno == EINTR);
        setitimer(ITIMER_REAL, &(struct itimerval){}, NULL);
    }
}

static int is_asleep(pid_t process)
{
    char file[64], state;

    snprintf(file, sizeof(file), "/proc/%d/stat", process);
    FILE *stat = fopen(file, "r");
    NEED(fscanf(stat, "%*d %*s %c", &state) == 1 && !fclose(stat));
    return state == 'S';
}

/* Calls whose errors nobody sees, since their callers are killed: EINTR in a wait, and ENOSYS at a tracer's stop. */
static void killed_callers(void)
{
    REPEAT(count) {
        pid_t child = fork();

        if (!child)
            _exit(epoll_wait(epoll_create1(0), (void *)page, 1, -1));
        while (!is_asleep(child))
            usleep(1000);
        NEED(!kill(child, SIGKILL) && reap(child) == SIGKILL);
        if (!(child = fork()))
            _exit(ptrace(PTRACE_TRACEME, 0, 0, 0) || kill(getpid(), SIGSTOP));
        NEED(waitpid(child, NULL, 0) == child && !ptrace(PTRACE_SYSCALL, child, 0, 0));
        NEED(waitpid(child, NULL, 0) == child && !kill(child, SIGKILL) && reap(child) == SIGKILL);
    }
}

/* `count` processes in a cgroup with memory.oom.group, of which one takes too much. */
static void group_oom(void)
{
    pid_t children[MOST_SOCKETS];
    int ready[2];

    put(cgroup, "memory.max", "16M");
    put(cgroup, "memory.swap.max", "0");
    put(cgroup, "memory.oom.group", "1");
    NEED(!pipe(ready));
    REPEAT(count) {
        if ((children[i] = fork())) {
            NEED(read(ready[0], page, 1) == 1);
            continue;
        }
        join();
        NEED(write(ready[1], page, 1) == 1);
        while (i < count - 1)
            pause();
        memset(memory(64 * MIB, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, 64 * MIB);
    }
    REPEAT(count) NEED(reap(children[i]) == SIGKILL);
}

/* Locks `count` pages of a device that are not cached. */
static void locked_pages(void)
{
    int fd = open(path, O_RDWR);

    NEED(!mlockall(MCL_CURRENT) && !posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED));
    char *pages = memory(count * PAGE, MAP_SHARED, fd, 0);
    NEED(!madvise(pages, count * PAGE, MADV_RANDOM));
    join();
    NEED(!mlock(pages, count * PAGE));
}

/* Dirties `count` pages of a device, which another unit writes out, and reads twice as many directly. */
static void writeback(void)
{
    int fd = open(path, O_RDWR), direct = open(path, O_RDONLY | O_DIRECT);

    NEED(!fsync(fd) && !posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED));
    REPEAT(2 * count) NEED(pread(direct, page, PAGE, 0) == PAGE);
    REPEAT(count) NEED(write(fd, page, PAGE) == PAGE);
    stand_by();
    NEED(!fsync(fd));
}

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_rwlock_t rwlock = PTHREAD_RWLOCK_INITIALIZER;
static pthread_cond_t condition = PTHREAD_COND_INITIALIZER;
static sem_t semaphore;
static volatile int waiter;

static void *__attribute__((noipa)) wants_mutex(void *unused)
{
    waiter = gettid();
    NEED(!pthread_mutex_lock(&mutex) && !pthread_mutex_unlock(&mutex));
    return NULL;
}

static void *__attribute__((noipa)) wants_rwlock(void *unused)
{
    waiter = gettid();
    NEED(!pthread_rwlock_rdlock(&rwlock) && !pthread_rwlock_unlock(&rwlock));
    return NULL;
}

/* On a lock that processes could share, at the start of a mapping. */
static void __attribute__((noipa)) gives_up(void)
{
    char *pages = memory(2 * PAGE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_mutex_t *shared = (void *)(pages + PAGE);
    pthread_mutexattr_t kind = {};
    struct timespec until;

    NEED(!munmap(pages, PAGE) && !pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED));
    NEED(!pthread_mutex_init(shared, &kind) && !pthread_mutex_lock(shared) && !clock_gettime(CLOCK_REALTIME, &until));
    until.tv_sec += 1;
    NEED(pthread_mutex_timedlock(shared, &until) == ETIMEDOUT);
}

static void *is_idle(void *unused)
{
    static pthread_mutex_t own = PTHREAD_MUTEX_INITIALIZER;

    NEED(!pthread_mutex_lock(&own));
    waiter = gettid();
    NEED(!pthread_cond_wait(&condition, &own) && !pthread_mutex_unlock(&own) && !sem_wait(&semaphore));
    return (void *)(long)usleep(10000);
}

/* Starts a thread, and returns once that has slept on a futex for 20 ms. */
static pthread_t blocked(void *(*work)(void *))
{
    pthread_t thread;
    char file[64];

    waiter = 0;
    NEED(!pthread_create(&thread, NULL, work, NULL));
    for (*page = 0; atoi(page) != SYS_futex; usleep(1000)) {
        snprintf(file, sizeof(file), "/proc/self/task/%d/syscall", waiter);
        int fd = open(file, O_RDONLY);
        page[fd < 0 ? 0 : read(fd, page, 16)] = 0;
        close(fd);
    }
    usleep(20000);
    return thread;
}

/* One wait for a mutex that times out. Then `count` waits each for a mutex and for an rwlock, among idle waits: on a
 * condition, a semaphore and a thread. */
static void locks(void)
{
    NEED(!sem_init(&semaphore, 0, 0));
    gives_up();
    REPEAT(count) {
        NEED(!pthread_mutex_lock(&mutex));
        pthread_t thread = blocked(wants_mutex);
        NEED(!pthread_mutex_unlock(&mutex) && !pthread_join(thread, NULL) && !pthread_rwlock_wrlock(&rwlock));
        thread = blocked(wants_rwlock);
        NEED(!pthread_rwlock_unlock(&rwlock) && !pthread_join(thread, NULL));
        thread = blocked(is_idle);
        NEED(!pthread_cond_signal(&condition) && !usleep(10000));
        NEED(!sem_post(&semaphore) && !pthread_join(thread, NULL));
    }
}

/* Sends buffers of several segments to a receiver that is deaf for a while. Prints the kernel's own count. */
static void lost_segments(void)
{
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    struct sock_filter drop = BPF_STMT(BPF_RET | BPF_K, 0);
    struct tcp_info info = {};
    int listener = socket(AF_INET, SOCK_STREAM, 0), sender = socket(AF_INET, SOCK_STREAM, 0), segment = 200;
    socklen_t size = sizeof(address), info_size = sizeof(info);

    NEED(!listen(listener, 1) && !getsockname(listener, (void *)&address, &size));
    NEED(!setsockopt(sender, IPPROTO_TCP, TCP_MAXSEG, &segment, sizeof(segment)));
    NEED(!connect(sender, (void *)&address, size));
    int receiver = accept(listener, NULL, NULL);
    NEED(!setsockopt(receiver, SOL_SOCKET, SO_ATTACH_FILTER, &(struct sock_fprog){1, &drop}, sizeof(struct sock_fprog)));
    REPEAT(count) NEED(write(sender, page, PAGE) == PAGE);
    while (!getsockopt(sender, IPPROTO_TCP, TCP_INFO, &info, &info_size) && !info.tcpi_retransmits)
        usleep(5000);
    NEED(!setsockopt(receiver, SOL_SOCKET, SO_DETACH_FILTER, &segment, sizeof(segment)));
    REPEAT(count) NEED(recv(receiver, page, PAGE, MSG_WAITALL) == PAGE);
    while (!getsockopt(sender, IPPROTO_TCP, TCP_INFO, &info, &info_size) && info.tcpi_unacked)
        usleep(5000);
    printf("%d\n", info.tcpi_total_retrans);
}

/* Sends a text and receives it, with a pair of io_uring's operations. */
static void carry(int sender, int receiver, char *text, const int operations[2], int flags)
{
    struct iovec halves[] = {{text, 5}, {text + 5, strlen(text) - 5}};
    struct msghdr message = {.msg_iov = halves, .msg_iovlen = 2};
    struct io_uring_sqe request = {.flags = flags, .addr = (long)text, .len = strlen(text)};

    if (operations[0] == IORING_OP_WRITEV)
        request.addr = (long)halves, request.len = 2;
    if (operations[0] == IORING_OP_SENDMSG)
        request.addr = (long)&message, request.len = 1;
    for (int end = 0; end < 2; end++) {
        request.opcode = operations[end];
        request.fd = end ? receiver : sender;
        NEED(through_io_uring(request) == strlen(text));
    }
}

/* HTTP requests through io_uring and through its workers, to the port PATH. Prints how many there were. */
static void ring_requests(void)
{
    static const int pairs[][2] = {
        {IORING_OP_SEND, IORING_OP_RECV}, {IORING_OP_WRITE, IORING_OP_READ}, {IORING_OP_WRITEV, IORING_OP_READV},
        {IORING_OP_SENDMSG, IORING_OP_RECVMSG}, {IORING_OP_SEND_ZC, IORING_OP_RECV},
    };
    char get[] = "GET /ring HTTP/1.1\r\n\r\n", created[] = "HTTP/1.1 201 Created\r\nContent-Length: 2\r\n\r\nok";
    struct sockaddr_in address = {AF_INET, htons(atoi(path)), {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0), made = 0;

    NEED(!setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    NEED(!bind(listener, (void *)&address, sizeof(address)) && !listen(listener, 1));
    NEED(!connect(client, (void *)&address, sizeof(address)));
    int server = accept(listener, NULL, NULL);

    for (; made < 2 * sizeof(pairs) / sizeof(*pairs); made++) {
        carry(client, server, get, pairs[made / 2], made % 2 ? IOSQE_ASYNC : 0);
        carry(server, client, created, pairs[made / 2], made % 2 ? IOSQE_ASYNC : 0);
    }
    printf("%d\n", made);
}

int main(int argc, char **argv)
{
    const struct step steps[] = {
        STEP(opens), STEP(syncs), STEP(both_widths), STEP(faults), STEP(interruptions), STEP(writeback), STEP(locks),
        STEP(group_oom, .joins_later = 1), STEP(locked_pages, .joins_later = 1), STEP(lost_segments),
        STEP(killed_callers), STEP(ring_requests), {},
    };
    return run_step(steps, argc, argv);
}
