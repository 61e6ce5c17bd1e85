/* Makes the kernel do things a known number of times. Its arguments are steps, run in order. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/bpf.h>
#include <net/if.h>
#include <netpacket/packet.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { FIRST_NUMBERED_SIZE = 1000 };

static char zeros[1 << 20];

static void need(int condition, const char *what)
{
    if (!condition) {
        perror(what);
        exit(3);
    }
}

static void pin(int cpu)
{
    cpu_set_t set = {0};
    CPU_SET(cpu, &set);
    need(!sched_setaffinity(0, sizeof(set), &set), "sched_setaffinity");
}

static void parent_lookups(long count)
{
    while (count--)
        syscall(SYS_getppid);
}

static void reap(void)
{
    for (int status; wait(&status) > 0;)
        need(status == 0, "a child");
}

static void on_both_cpus(long count)
{
    volatile int *ready = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (int cpu = 0; cpu < 2; cpu++) {
        if (fork())
            continue;
        pin(cpu);
        ready[cpu] = 1;
        while (!ready[!cpu])
            ;
        parent_lookups(count);
        _exit(0);
    }
    reap();
}

static int is_asleep(pid_t pid)
{
    char path[64], text[64] = "";
    snprintf(path, sizeof(path), "/proc/%d/wchan", pid);
    int fd = open(path, O_RDONLY);
    need(read(fd, text, sizeof(text) - 1) >= 0, path);
    close(fd);
    return strstr(text, "nanosleep") != NULL;
}

static void wake(int signal) {}

/* All are asleep before the first is woken. */
static void sleepers(long count)
{
    pid_t all[count];
    signal(SIGUSR1, wake);
    for (long i = 0; i < count; i++)
        if (!(all[i] = fork()))
            _exit(syscall(SYS_nanosleep, &(struct timespec){3600}, NULL) != -1);
    for (long i = 0; i < count; i++)
        while (!is_asleep(all[i]))
            sched_yield();
    for (long i = 0; i < count; i++)
        kill(all[i], SIGUSR1);
    reap();
}

static int load_program(const char *name, int turns)
{
    struct bpf_insn code[] = {
        {BPF_ALU64 | BPF_MOV | BPF_K, 0, 0, 0, turns},
        {BPF_ALU64 | BPF_ADD | BPF_K, 0, 0, 0, -1},
        {BPF_JMP | BPF_JNE | BPF_K, 0, 0, -2, 0},
        {BPF_JMP | BPF_EXIT},
    };
    union bpf_attr attr = {.prog_type = BPF_PROG_TYPE_SOCKET_FILTER, .insn_cnt = 4, .insns = (long)code, .license = (long)"GPL"};
    strncpy(attr.prog_name, name, BPF_OBJ_NAME_LEN - 1);
    int fd = syscall(SYS_bpf, BPF_PROG_LOAD, &attr, sizeof(attr));
    need(fd >= 0, "BPF_PROG_LOAD");
    return fd;
}

static void spin_in_program(long milliseconds)
{
    char packet[64] = "";
    int fd = load_program("spinner", 4000);
    while (clock() < milliseconds * (CLOCKS_PER_SEC / 1000)) {
        union bpf_attr attr = {.test = {.prog_fd = fd, .data_in = (long)packet, .data_size_in = 64, .repeat = 500}};
        need(!syscall(SYS_bpf, BPF_PROG_TEST_RUN, &attr, sizeof(attr)), "BPF_PROG_TEST_RUN");
    }
}

/* Frames of an EtherType set aside for experiments, so that the kernel's own can be told apart. */
static void frames(const char *interface, long count)
{
    struct sockaddr_ll to = {AF_PACKET, htons(0x88b5), if_nametoindex(interface), .sll_halen = 6};
    int fd = socket(AF_PACKET, SOCK_DGRAM, 0);
    while (count--)
        need(sendto(fd, "frame", 5, 0, (struct sockaddr *)&to, sizeof(to)) == 5, "sendto");
}

static void to_closed_port(long count)
{
    struct sockaddr_in to = {AF_INET, htons(9), {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    while (count--)
        need(sendto(fd, "x", 1, 0, (struct sockaddr *)&to, sizeof(to)) == 1, "sendto");
}

/* Each cgroup lives for one call of one child. */
static void short_lived_cgroups(long first, long count)
{
    char path[128];
    for (long n = first; n < first + count; n++) {
        int length = snprintf(path, sizeof(path), "/sys/fs/cgroup/job-%ld.scope", n);
        need(!mkdir(path, 0755), path);
        if (!fork()) {
            strcpy(path + length, "/cgroup.procs");
            need(write(open(path, O_WRONLY), "0", 1) == 1, path);
            parent_lookups(1);
            _exit(0);
        }
        reap();
        need(!rmdir(path), path);
    }
}

static void look_up_parent(long turn)
{
    parent_lookups(1);
}

/* The size tells which write this is, and sets it apart from the program's own output. */
static void numbered_write(long turn)
{
    static int null;
    if (!null)
        null = open("/dev/null", O_WRONLY);
    need(write(null, zeros, FIRST_NUMBERED_SIZE + turn) >= 0, "write");
}

/* Acts again and again, with this pause in microseconds. Then prints how often. */
static void until_input_ends(void (*act)(long turn), long pause)
{
    long made = 0;
    puts("waiting");
    fflush(stdout);
    fcntl(0, F_SETFL, O_NONBLOCK);
    for (char byte; read(0, &byte, 1); usleep(pause), made++)
        act(made);
    printf("%ld\n", made);
}

int main(int argc, char **argv)
{
    char byte;

    for (char **word = argv + 1; *word;) {
        const char *step = *word++;
#define IS(name) !strcmp(step, name)
#define NUMBER atol(*word++)
#define REPEAT for (long left = NUMBER; left--;)
        if (IS("name")) {
            prctl(PR_SET_NAME, *word++);
        } else if (IS("cpu")) {
            pin(NUMBER);
        } else if (IS("getppid")) {
            parent_lookups(NUMBER);
        } else if (IS("both")) {
            on_both_cpus(NUMBER);
        } else if (IS("write")) {
            need(write(open("/dev/null", O_WRONLY), zeros, NUMBER) >= 0, "write");
        } else if (IS("fsync")) {
            need(!fsync(open(*word++, O_WRONLY | O_CREAT, 0600)), "fsync");
        } else if (IS("sleepers")) {
            sleepers(NUMBER);
        } else if (IS("missing")) {
            REPEAT need(open("/no/such/file", O_RDONLY) < 0, "open");
        } else if (IS("mmap")) { /* all six arguments; it fails, as 77 is not open */
            syscall(SYS_mmap, 0, 8192L, 1L, 2L, 77L, 4096L);
        } else if (IS("stat")) {
            REPEAT syscall(SYS_fstat, 0, zeros);
        } else if (IS("faults")) {
            REPEAT *(volatile char *)mmap((void *)0x10000000, 4096, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) = 1;
        } else if (IS("forks")) {
            REPEAT if (!fork()) _exit(0);
            reap();
#ifdef __x86_64__
        } else if (IS("int80")) { /* the 32-bit call of this number, with -1 as its first two arguments */
            long number = NUMBER;
            asm volatile("int $0x80" : "+a"(number) : "b"(-1), "c"(-1) : "r8", "r9", "r10", "r11", "memory");
#endif
        } else if (IS("winch")) {
            REPEAT kill(getpid(), SIGWINCH);
        } else if (IS("udp")) {
            to_closed_port(NUMBER);
        } else if (IS("frames")) {
            const char *interface = *word++;
            frames(interface, NUMBER);
        } else if (IS("flicker")) {
            const char *name = *word++;
            REPEAT close(load_program(name, 1));
        } else if (IS("hold")) {
            load_program(*word++, 1);
        } else if (IS("spin")) {
            spin_in_program(NUMBER);
        } else if (IS("cgroups")) {
            long first = NUMBER;
            short_lived_cgroups(first, NUMBER);
        } else if (IS("pid")) {
            printf("%d\n", getpid());
        } else if (IS("wait")) {
            puts("waiting");
            fflush(stdout);
            need(read(0, &byte, 1) == 0, "read");
        } else if (IS("steady")) {
            until_input_ends(look_up_parent, NUMBER);
        } else if (IS("numbered")) {
            until_input_ends(numbered_write, NUMBER);
        } else {
            fprintf(stderr, "unknown step %s\n", step);
            return 2;
        }
    }
    return 0;
}
