/* A program to put uprobes on. Its arguments are steps, run in order; see main(). */
#define _GNU_SOURCE
#define _SDT_HAS_SEMAPHORES 1
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/sdt.h>
#include <time.h>
#include <unistd.h>

#define PROBED __attribute__((noipa, used))

__attribute__((section(".probes"))) volatile unsigned short target_note_semaphore;
static jmp_buf escape;
static pthread_barrier_t everyone;
volatile int global = -77;

PROBED long call(long a, long b, long c, long d, long e, long f) { return a; }
PROBED int narrow(int a) { return a; }
PROBED void text(const char *string) { asm volatile("" ::: "memory"); }
PROBED void touch(const volatile char *string) { (void)*string; }
PROBED void begin(long key, long tag) { asm volatile("" ::: "memory"); }
PROBED void finish(long key, long tag) { asm volatile("" ::: "memory"); }
PROBED void nap(long microseconds) { usleep(microseconds); }
PROBED void gather(void) { pthread_barrier_wait(&everyone); }
PROBED void leave(int jump) { if (jump) longjmp(escape, 1); }
PROBED void vector(char **strings) { asm volatile("" ::: "memory"); }
PROBED void eight(long a, long b, long c, long d, long e, long f, long g, long h) { asm volatile("" ::: "memory"); }
PROBED int receive(char *text, long *got) { strcpy(text, "after"); *got = 100; return !prctl(PR_SET_NAME, "received"); }
PROBED int nest(int depth) { usleep(2000); return depth > 1 ? nest(depth - 1) + 1 : 1; }

static long number(char *word) { return word[0] == '-' ? strtol(word, NULL, 0) : (long)strtoul(word, NULL, 0); }

static void *calls(void *count)
{
    for (long i = 0; i < (long)count; i++)
        call(i, 0, 0, 0, 0, 0);
    return NULL;
}

static void *gathers(void *unused) { gather(); return NULL; }

static struct { volatile long made, meetings; } __attribute__((aligned(64))) racers[2];
static long meetings_wanted;

static int pin(long cpu)
{
    cpu_set_t set = {0};
    CPU_SET(cpu, &set);
    return sched_setaffinity(0, sizeof(set), &set);
}

/* A meeting is a call during which the other CPU's thread finished exactly one. Threads that take turns have none. */
static void *races(void *unused)
{
    int cpu = pthread_barrier_wait(&everyone) == PTHREAD_BARRIER_SERIAL_THREAD;
    if (pin(cpu))
        exit(3);
    while (racers[0].meetings + racers[1].meetings < meetings_wanted) {
        long other = racers[!cpu].made;
        call(racers[cpu].made % 64, 0, 0, 0, 0, 0);
        racers[cpu].made++;
        racers[cpu].meetings += racers[!cpu].made == other + 1;
    }
    return NULL;
}

static void threads(long count, void *(*job)(void *), long argument)
{
    pthread_t *all = calloc(count, sizeof(*all));
    for (long i = 0; i < count; i++)
        if (pthread_create(&all[i], NULL, job, (void *)argument))
            exit(3);
    for (long i = 0; i < count; i++)
        pthread_join(all[i], NULL);
}

static void *from_hex(const char *hex)
{
    unsigned char *bytes = calloc(1, strlen(hex) / 2 + 4096);
    for (size_t i = 0; hex[2 * i]; i++)
        sscanf(hex + 2 * i, "%2hhx", &bytes[i]);
    return bytes;
}

static void jump(int really)
{
    if (!setjmp(escape))
        leave(really);
}

static int input_ended(void)
{
    char byte;
    return read(0, &byte, 1) == 0;
}

int main(int argc, char **argv)
{
    for (char **word = argv + 1; *word;) {
        const char *step = *word++;
#define IS(name) !strcmp(step, name)
#define NUMBER number(*word++)
        if (IS("count")) { /* call(0), call(1)... */
            calls((void *)NUMBER);
        } else if (IS("one")) {
            call(NUMBER, 0, 0, 0, 0, 0);
        } else if (IS("six")) {
            long n[6];
            for (int i = 0; i < 6; i++)
                n[i] = NUMBER;
            call(n[0], n[1], n[2], n[3], n[4], n[5]);
        } else if (IS("bytes")) { /* call() with a pointer to these, given in hexadecimal */
            call((long)from_hex(*word++), 0, 0, 0, 0, 0);
        } else if (IS("threads")) {
            long count = NUMBER;
            threads(count, calls, NUMBER);
        } else if (IS("gather")) { /* so many threads inside gather() at once */
            long count = NUMBER;
            pthread_barrier_init(&everyone, NULL, count);
            threads(count, gathers, 0);
        } else if (IS("linger")) { /* so many threads that stay inside gather() */
            long count = NUMBER;
            pthread_barrier_init(&everyone, NULL, count + 1);
            for (pthread_t thread; count--;)
                if (pthread_create(&thread, NULL, gathers, NULL))
                    exit(3);
        } else if (IS("narrow")) {
            narrow(NUMBER);
        } else if (IS("text")) {
            text(*word++);
        } else if (IS("vector")) { /* the steps that follow, which end in NULL before the environment */
            vector(word);
        } else if (IS("eight")) {
            eight(1, 2, 3, 4, 5, 6, 7, -8);
        } else if (IS("receive")) {
            receive((char[16]){"before"}, &(long){7});
        } else if (IS("null")) {
            text(NULL);
        } else if (IS("cold")) { /* a file's text, on a page that only the call brings in */
            touch(mmap(NULL, 4096, PROT_READ, MAP_PRIVATE, open(*word++, O_RDONLY), 0));
        } else if (IS("begin") || IS("finish")) {
            long key = NUMBER;
            (IS("begin") ? begin : finish)(key, NUMBER);
        } else if (IS("nap")) {
            nap(NUMBER);
        } else if (IS("nest")) {
            nest(NUMBER);
        } else if (IS("jump")) {
            jump(NUMBER);
        } else if (IS("note")) {
            int n = NUMBER;
            if (target_note_semaphore)
                STAP_PROBE4(target, note, n, "noted", 42, global);
        } else if (IS("name")) {
            prctl(PR_SET_NAME, *word++);
        } else if (IS("ids")) {
            long uid = NUMBER;
            if (setgid(NUMBER) || setuid(uid))
                return 3;
        } else if (IS("cpu")) {
            if (pin(NUMBER))
                return 3;
        } else if (IS("join")) { /* a cgroup, by its cgroup.procs */
            if (write(open(*word++, O_WRONLY), "0", 1) != 1)
                return 3;
        } else if (IS("pid")) {
            printf("%d\n", getpid());
        } else if (IS("wait")) {
            puts("waiting");
            fflush(stdout);
            input_ended();
        } else if (IS("steady")) { /* call() with this pause in microseconds until the input ends; prints how often */
            long pause = NUMBER, made = 0;
            puts("waiting");
            fflush(stdout);
            fcntl(0, F_SETFL, O_NONBLOCK);
            for (; !input_ended(); usleep(pause))
                call(made++ % 7, 0, 0, 0, 0, 0);
            printf("%ld\n", made);
        } else if (IS("spin")) { /* as steady, with no pause */
            long made = 0;
            puts("waiting");
            fflush(stdout);
            fcntl(0, F_SETFL, O_NONBLOCK);
            for (; !input_ended(); made += 1000)
                calls((void *)1000);
            printf("%ld\n", made);
        } else if (IS("numbered")) { /* as steady, but with call(0), call(1)... each followed by narrow() of the same */
            long pause = NUMBER, made = 0;
            puts("waiting");
            fflush(stdout);
            fcntl(0, F_SETFL, O_NONBLOCK);
            for (; !input_ended(); usleep(pause), made++)
                narrow(call(made, made % 7, 0, 0, 0, 0));
            printf("%ld\n", made);
        } else if (IS("race")) { /* call(0) to call(63) in turn on two CPUs, until they met so often; prints the calls */
            meetings_wanted = NUMBER;
            pthread_barrier_init(&everyone, NULL, 2);
            threads(2, races, 0);
            printf("%ld\n", racers[0].made + racers[1].made);
        } else {
            fprintf(stderr, "unknown step %s\n", step);
            return 2;
        }
    }
    return 0;
}
