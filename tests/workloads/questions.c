/* Does what the cookbook and the later bundled probes ask about. Where the kernel has a figure, it prints that.
 *
 *   questions CGROUP STEP COUNT [PATH or FAMILY]
 *
 * FAMILY is 4, 6, or "mapped" for IPv4 between IPv6 sockets. All traffic stays on loopback, between its own sockets. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <linux/futex.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <netdb.h>
#include <pthread.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>

#include "steps.h"

enum { PORT = 19437, HUGE_PAGE = 2 * MIB };

static union { struct sockaddr any; struct sockaddr_in four; struct sockaddr_in6 six; } address;

static int new_socket(int flags) { return socket(address.any.sa_family, SOCK_STREAM | flags, 0); }
static int dial(int fd) { return connect(fd, &address.any, sizeof(address)); }

static int listen_on_loopback(int backlog)
{
    if (!strcmp(path, "4")) {
        address.four = (struct sockaddr_in){AF_INET, htons(PORT), {htonl(INADDR_LOOPBACK)}};
    } else {
        address.six = (struct sockaddr_in6){AF_INET6, htons(PORT)};
        inet_pton(AF_INET6, strcmp(path, "6") ? "::ffff:127.0.0.1" : "::1", &address.six.sin6_addr);
    }
    int listener = new_socket(0), yes = 1;
    NEED(!setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes)));
    NEED(!bind(listener, &address.any, sizeof(address)) && !listen(listener, backlog));
    return listener;
}

static struct tcp_info info_of(int fd)
{
    struct tcp_info info;
    socklen_t size = sizeof(info);

    NEED(!getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size));
    return info;
}

/* Each client sends 1000 bytes, gets 300, waits 30 ms and closes first. Prints each one's last round-trip time. */
static void talks(void)
{
    int listener = listen_on_loopback(8);

    REPEAT(count) {
        int client = new_socket(0);
        NEED(!dial(client));
        int server = accept(listener, NULL, NULL);
        NEED(write(client, page, 1000) == 1000 && recv(server, page, 1000, MSG_WAITALL) == 1000);
        NEED(write(server, page, 300) == 300 && recv(client, page, 300, MSG_WAITALL) == 300);
        usleep(30000);
        NEED(!shutdown(client, SHUT_WR) && read(server, page, 1) == 0 && !close(server));
        while (info_of(client).tcpi_state != TCP_CLOSE)
            usleep(1000);
        printf("%u\n", info_of(client).tcpi_rtt);
        close(client);
    }
}

/* A number in a file of two lines, names and then values, such as /proc/net/netstat. */
static long statistic(const char *file, const char *name)
{
    static char names[8192], values[8192];
    FILE *stream = fopen(file, "r");
    char *in_names, *in_values;

    NEED(stream && fgets(names, sizeof(names), stream) && fgets(values, sizeof(values), stream));
    fclose(stream);
    char *word = strtok_r(names, " ", &in_names), *value = strtok_r(values, " ", &in_values);
    while (strcmp(word, name))
        word = strtok_r(NULL, " ", &in_names), value = strtok_r(NULL, " ", &in_values);
    return atol(value);
}

/* In a network of its own, `count` clients call a listener with room for one. Prints the kernel's ListenOverflows. */
static void overflows(void)
{
    struct ifreq up = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    int clients[MOST_SOCKETS];

    NEED(count <= MOST_SOCKETS && !unshare(CLONE_NEWNET) && !ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCSIFFLAGS, &up));
    int listener = listen_on_loopback(0);
    NEED(!dial(new_socket(0)) && poll(&(struct pollfd){listener, POLLIN}, 1, -1) == 1);
    REPEAT(count - 1) NEED(dial(clients[i] = new_socket(SOCK_NONBLOCK)) && errno == EINPROGRESS);
    while (statistic("/proc/self/net/netstat", "ListenOverflows") < count - 1)
        usleep(1000);
    REPEAT(count - 1) close(clients[i]);
    printf("%ld\n", statistic("/proc/self/net/netstat", "ListenOverflows"));
}

static struct rusage usage(void)
{
    struct rusage used;

    getrusage(RUSAGE_SELF, &used);
    return used;
}

/* The file, with none of it in the page cache. The program's own pages are locked in, so that they do not count. */
static int open_uncached(void)
{
    int fd = open(path, O_RDONLY);

    NEED(!posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED) && !posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM));
    NEED(!mlockall(MCL_CURRENT));
    join();
    return fd;
}

/* Reads each of `count` pages twice. Prints how many bytes came from storage. */
static void rereads(void)
{
    int fd = open_uncached();
    long before = usage().ru_inblock;

    REPEAT(2 * count) NEED(pread(fd, page, PAGE, i / 2 * PAGE) == PAGE);
    printf("%ld\n", 512 * (usage().ru_inblock - before));
}

static void major_faults(void)
{
    volatile char *pages = mmap(NULL, count * PAGE, PROT_READ, MAP_SHARED, open_uncached(), 0);
    long before = usage().ru_majflt;

    NEED(!madvise((void *)pages, count * PAGE, MADV_RANDOM));
    REPEAT(count) (void)pages[i * PAGE];
    printf("%ld\n", usage().ru_majflt - before);
}

/* `count` each of waits that time out, that are woken, and that find the word changed and so are none. */
static void futexes(void)
{
    int *word = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    REPEAT(count) {
        NEED(syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, 0, &(struct timespec){0, 2000000}) && errno == ETIMEDOUT);
        NEED(syscall(SYS_futex, word, FUTEX_WAIT, 1, NULL) && errno == EAGAIN);
        pid_t child = fork();
        if (!child)
            _exit(syscall(SYS_futex, word, FUTEX_WAIT, 0, NULL));
        while (syscall(SYS_futex, word, FUTEX_WAKE, 1) != 1)
            usleep(1000);
        reap(child);
    }
}

static void *exec_true(void *unused)
{
    /* On the stack, so that the strings are in memory. The environment lies right after the arguments' NULL. */
    char file[] = "/bin/true", name[] = "true", one[] = "one", empty[] = "", three[] = "three", secret[] = "SECRET=1";
    char *vectors[] = {name, one, empty, three, NULL, secret, NULL};

    execve(file, vectors, vectors + 5);
    _exit(1);
}

/* Prints the parent's id. */
static void execs_from_threads(void)
{
    REPEAT(count) {
        pthread_t thread;
        pid_t child = fork();
        if (!child) {
            pthread_create(&thread, NULL, exec_true, NULL);
            for (;;)
                pause();
        }
        reap(child);
    }
    printf("%d\n", getpid());
}

static long time_waited(void)
{
    long ran, waited;
    FILE *file = fopen("/proc/self/schedstat", "r");

    NEED(file && fscanf(file, "%ld %ld", &ran, &waited) == 2);
    return waited;
}

/* Two children spin on one CPU for `count` milliseconds each. Each prints the nanoseconds that it has waited. */
static void rivals(void)
{
    cpu_set_t one = {0};

    CPU_SET(sched_getcpu(), &one);
    NEED(!sched_setaffinity(0, sizeof(one), &one));
    REPEAT(2) {
        if (fork())
            continue;
        while (clock() < count * (CLOCKS_PER_SEC / 1000))
            continue;
        printf("%ld\n", time_waited());
        exit(0);
    }
    REPEAT(2) NEED(wait(NULL) > 0);
}

/* `count` times: opens PATH by a relative name, writes 100 bytes, reads 40, and gives it to the user 1234. */
static void file_uses(void)
{
    char folder[PAGE], *name = strrchr(strcpy(folder, path), '/');

    *name++ = 0;
    NEED(!chdir(folder));
    REPEAT(count) {
        int fd = open(name, O_RDWR | O_CREAT, 0600);
        NEED(write(fd, page, 100) == 100 && pread(fd, page, 40, 0) == 40 && !chown(name, 1234, 55) && !close(fd));
    }
}

/* Writes 77 bytes each to a pipe and to a file in memory, and tries a socket that has no IP address. */
static void nameless_files(void)
{
    struct sockaddr_un nobody = {AF_UNIX, "/no/such/socket"};
    int ends[2];

    NEED(!pipe(ends) && write(ends[1], page, 77) == 77 && write(memfd_create("note", 0), page, 77) == 77);
    NEED(connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&nobody, sizeof(nobody)));
}

/* `count` calls of getpid by its number for 32 bits, which is writev's for 64, and two by that for 64. */
static void calls_of_32_bits(void)
{
#ifdef __x86_64__
    REPEAT(count) {
        int number = 20;
        asm volatile("int $0x80" : "+a"(number) : : "r8", "r9", "r10", "r11", "memory");
    }
#endif
    REPEAT(2) syscall(SYS_getpid);
}

/* Touches `count` huge pages and as many small ones, at fixed addresses. Prints the physical address of each. */
static void page_sizes(void)
{
    int pagemap = open("/proc/self/pagemap", O_RDONLY);

    put("/proc/sys/vm", "nr_hugepages", "8");
    REPEAT(2 * count) {
        char *at = (char *)0x40000000 + i * HUGE_PAGE;
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | (i < count ? MAP_HUGETLB : 0);
        unsigned long entry;

        NEED(mmap(at, i < count ? HUGE_PAGE : PAGE, PROT_READ | PROT_WRITE, flags, -1, 0) == at);
        at[8] = 1;
        NEED(pread(pagemap, &entry, 8, (long)at / PAGE * 8) == 8);
        printf("%lu\n", (entry & ((1ul << 55) - 1)) * PAGE + 8);
    }
    put("/proc/sys/vm", "nr_hugepages", "0");
}

/* Each round, one lookup succeeds and two fail. None asks a server. */
static void lookups(void)
{
    struct addrinfo numeric = {.ai_flags = AI_NUMERICHOST}, *found;

    REPEAT(count) {
        NEED(getaddrinfo("127.0.0.1", NULL, &numeric, &found) == 0);
        NEED(getaddrinfo("no.number", NULL, &numeric, &found) == EAI_NONAME);
        NEED(getaddrinfo("127.0.0.1", "no service", &numeric, &found) == EAI_SERVICE);
    }
}

static void execs_by_descriptor(void)
{
    char *arguments[] = {"true", NULL};

    REPEAT(count) {
        pid_t child = fork();

        if (!child)
            NEED(!fexecve(open("/bin/true", O_RDONLY), arguments, environ));
        reap(child);
    }
}

int main(int argc, char **argv)
{
    const struct step steps[] = {
        STEP(talks), STEP(overflows), STEP(rereads, .joins_later = 1), STEP(major_faults, .joins_later = 1),
        STEP(futexes), STEP(execs_from_threads), STEP(rivals), STEP(file_uses), STEP(nameless_files),
        STEP(calls_of_32_bits), STEP(page_sizes), STEP(lookups), STEP(execs_by_descriptor), {},
    };
    return run_step(steps, argc, argv);
}
