/* Makes the kernel do what a bundled probe counts, a known number of times.
 *
 *   catalog CGROUP STEP COUNT [PATH]
 *
 * The work belongs to CGROUP. Where a probe has to find the owner in its arguments, the step sets things up there
 * and then acts from the sibling bystander.service. All traffic stays on loopback, between its own sockets. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/sock_diag.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "steps.h"

enum { PORT = 19436 };

static void forks(void)
{
    REPEAT(count) {
        pid_t child = fork();
        if (!child)
            _exit(0);
        reap(child);
    }
}

static void execs(void)
{
    REPEAT(count) {
        pid_t child = fork();
        if (!child)
            NEED(!execl("/bin/true", "true", NULL));
        reap(child);
    }
}

/* `count` crashes, then one SIGABRT and one harmless SIGTERM from outside. */
static void crashes(void)
{
    int signals[] = {SIGABRT, SIGTERM};

    prctl(PR_SET_DUMPABLE, 0);
    REPEAT(count) {
        pid_t child = fork();
        if (!child)
            *(volatile int *)NULL = 1;
        NEED(reap(child) == SIGSEGV);
    }
    REPEAT(2) {
        join();
        pid_t child = fork();
        while (!child)
            pause();
        stand_by();
        kill(child, signals[i]);
        NEED(reap(child) == signals[i]);
    }
}

static void missing_files(void)
{
    REPEAT(count) NEED(open("/proc/no-such-file", O_RDONLY) < 0 && errno == ENOENT);
}

static void bad_closes(void)
{
    REPEAT(count) NEED(close(-1) < 0 && errno == EBADF);
}

/* One open, and `count` times: two writes, an fsync, an fdatasync, an fsync and four reads. */
static void files(void)
{
    int fd = open(path, O_RDWR | O_CREAT, 0600);

    REPEAT(count) {
        REPEAT(2) NEED(write(fd, page, PAGE) == PAGE);
        NEED(!fsync(fd) && !fdatasync(fd) && !fsync(fd));
        REPEAT(4) NEED(pread(fd, page, PAGE, 0) == PAGE);
    }
}

/* `count` reads of a device, and a tenth as many writes, each flushed. */
static void direct_io(void)
{
    int fd = open(path, O_RDWR | O_DIRECT);

    REPEAT(count) NEED(pread(fd, page, PAGE, i * PAGE) == PAGE);
    REPEAT(count / 10) NEED(pwrite(fd, page, PAGE, i * PAGE) == PAGE && !fsync(fd));
}

static void read_uncached(int fd, int pages)
{
    NEED(!posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED) && !posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM));
    REPEAT(pages) NEED(pread(fd, page, PAGE, i * PAGE) == PAGE);
}

static void cache_misses(void)
{
    int fd = open(path, O_RDONLY);

    /* Or the program's own pages might be among the misses. */
    NEED(!mlockall(MCL_CURRENT));
    join();
    read_uncached(fd, count);
}

static void reclaims(void)
{
    int fd = open(path, O_RDONLY);

    REPEAT(count) {
        /* With nothing to reclaim, the kernel would try again and again. */
        read_uncached(fd, 128);
        put(cgroup, "memory.reclaim", "4096");
    }
}

static void *occupy(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    NEED(memory != MAP_FAILED);
    return memset(memory, 1, size);
}

/* This process passes the limit, and its child "victim" dies of that. */
static void ooms(void)
{
    int ready[2];

    put(cgroup, "memory.max", "16M");
    put(cgroup, "memory.swap.max", "0");
    /* A victim may be slow to free its memory, and we must not be the next. */
    put("/proc/self", "oom_score_adj", "-1000");
    NEED(!pipe(ready));
    REPEAT(count) {
        pid_t child = fork();
        if (!child) {
            prctl(PR_SET_NAME, "victim");
            put("/proc/self", "oom_score_adj", "1000");
            occupy(10 * MIB);
            NEED(write(ready[1], page, 1) == 1);
            for (;;)
                pause();
        }
        NEED(read(ready[0], page, 1) == 1);
        munmap(occupy(8 * MIB), 8 * MIB);
        NEED(reap(child) == SIGKILL);
    }
}

static long tenths_of_seconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 10 + now.tv_nsec / 100000000;
}

/* Uses up `count` periods' quota, and stays for as many periods: a busy emulator may charge it all in one gulp. */
static void spin(void)
{
    clock_t until = clock() + count * (CLOCKS_PER_SEC / 100);
    long last_period = tenths_of_seconds() + count;

    put(cgroup, "cpu.max", "10000 100000");
    while (clock() < until || tenths_of_seconds() < last_period)
        continue;
    put(cgroup, "cpu.max", "max");
}

static long times_asleep(void)
{
    struct rusage usage;

    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_nvcsw;
}

/* A sleep may be over before it has begun, so go by the kernel's count. */
static void sleeps(void)
{
    for (long until = times_asleep() + count; times_asleep() < until;)
        usleep(2000);
}

static struct sockaddr_in address;

/* A socket on loopback, whose address is then in `address`. */
static int bound(int type, int port)
{
    int fd = socket(AF_INET, type, 0), yes = 1;
    socklen_t size = sizeof(address);

    address = (struct sockaddr_in){AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    NEED(!port || !setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes)));
    NEED(!bind(fd, (void *)&address, size) && !getsockname(fd, (void *)&address, &size));
    return fd;
}

static int dial(int fd) { return connect(fd, (void *)&address, sizeof(address)); }

static void make_clients(int *clients, int flags)
{
    NEED(count <= MOST_SOCKETS);
    REPEAT(count) clients[i] = socket(AF_INET, SOCK_STREAM | flags, 0);
}

static void listen_deafly(void)
{
    struct sock_filter drop = BPF_STMT(BPF_RET | BPF_K, 0);
    struct sock_fprog filter = {1, &drop};
    int listener = bound(SOCK_STREAM, 0);

    NEED(!setsockopt(listener, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter)) && !listen(listener, 1));
}

/* Connects to a deaf listener until each SYN has been sent again. Prints the kernel's own count. */
static void retransmits(void)
{
    int clients[MOST_SOCKETS], total = 0;

    listen_deafly();
    make_clients(clients, SOCK_NONBLOCK);
    stand_by();
    REPEAT(count) NEED(dial(clients[i]) < 0 && errno == EINPROGRESS);
    REPEAT(count) {
        struct tcp_info info = {0};
        socklen_t size = sizeof(info);

        while (!getsockopt(clients[i], IPPROTO_TCP, TCP_INFO, &info, &size) && !info.tcpi_total_retrans)
            usleep(5000);
        close(clients[i]);
        total += info.tcpi_total_retrans;
    }
    printf("%d\n", total);
}

/* In a network of its own, a SYN goes out and the route goes away. Waits for `count` attempts to send it again. */
static void failed_retransmits(void)
{
    struct ifreq up = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    struct ifreq no_address = {.ifr_name = "lo", .ifr_addr.sa_family = AF_INET};
    struct tcp_info info = {0};
    socklen_t size = sizeof(info);

    NEED(!unshare(CLONE_NEWNET));
    int client = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    NEED(!ioctl(client, SIOCSIFFLAGS, &up));
    listen_deafly();
    NEED(dial(client) < 0 && errno == EINPROGRESS);
    NEED(!ioctl(client, SIOCSIFADDR, &no_address));
    while (!getsockopt(client, IPPROTO_TCP, TCP_INFO, &info, &size) && info.tcpi_retransmits < count)
        usleep(5000);
    NEED(info.tcpi_retransmits >= count && !info.tcpi_total_retrans);
}

static void refusals(void)
{
    int clients[MOST_SOCKETS];

    bound(SOCK_STREAM, 0);
    make_clients(clients, 0);
    stand_by();
    REPEAT(count) NEED(dial(clients[i]) < 0 && errno == ECONNREFUSED);
}

static void connect_and_wait(int listener)
{
    NEED(!dial(socket(AF_INET, SOCK_STREAM, 0)));
    NEED(poll(&(struct pollfd){listener, POLLIN}, 1, -1) == 1);
}

/* Accepts `count` connections, each 30 ms late, and leaves one more unaccepted. */
static void late_accepts(void)
{
    int listener = bound(SOCK_STREAM, PORT);

    NEED(!listen(listener, 8));
    stand_by();
    REPEAT(count) {
        connect_and_wait(listener);
        usleep(30000);
        NEED(accept(listener, NULL, NULL) >= 0);
    }
    connect_and_wait(listener);
    close(listener);
}

static void send_datagrams(void)
{
    int sender = socket(AF_INET, SOCK_DGRAM, 0);

    REPEAT(count) NEED(sendto(sender, page, 1000, 0, (void *)&address, sizeof(address)) == 1000);
}

/* The port stays ours, but a socket that is connected to itself takes nobody else's datagrams. */
static void stray_datagrams(void)
{
    NEED(!dial(bound(SOCK_DGRAM, 0)));
    send_datagrams();
}

/* The same over IPv6, to tell these drops from those of a scraper that finds no daemon listening. */
static void stray_datagrams6(void)
{
    struct sockaddr_in6 own = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    socklen_t size = sizeof(own);
    int holder = socket(AF_INET6, SOCK_DGRAM, 0), sender = socket(AF_INET6, SOCK_DGRAM, 0);

    NEED(!bind(holder, (void *)&own, size) && !getsockname(holder, (void *)&own, &size));
    NEED(!connect(holder, (void *)&own, size));
    REPEAT(count) NEED(sendto(sender, page, 1000, 0, (void *)&own, size) == 1000);
}

/* Prints how many fitted the smallest buffer. */
static void flood(void)
{
    int receiver = bound(SOCK_DGRAM, 0), size = 1, received = 0;

    NEED(!setsockopt(receiver, SOL_SOCKET, SO_RCVBUF, &size, sizeof(size)));
    stand_by();
    send_datagrams();
    /* ksoftirqd may still hold some, so go on until the socket has taken or dropped them all. */
    unsigned memory[SK_MEMINFO_VARS] = {};
    for (socklen_t length = sizeof(memory); received + memory[SK_MEMINFO_DROPS] < count; usleep(1000)) {
        while (recv(receiver, page, PAGE, MSG_DONTWAIT) > 0)
            received++;
        NEED(!getsockopt(receiver, SOL_SOCKET, SO_MEMINFO, memory, &length));
    }
    printf("%d\n", received);
}

int main(int argc, char **argv)
{
    const struct step steps[] = {
        STEP(forks), STEP(execs), STEP(crashes), STEP(missing_files), STEP(bad_closes), STEP(files),
        STEP(direct_io), STEP(cache_misses, .joins_later = 1), STEP(reclaims), STEP(ooms), STEP(spin), STEP(sleeps),
        STEP(retransmits), STEP(refusals), STEP(late_accepts), STEP(stray_datagrams), STEP(stray_datagrams6),
        STEP(flood), STEP(failed_retransmits), {},
    };
    return run_step(steps, argc, argv);
}
