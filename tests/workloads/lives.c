/* A program whose threads, children and code come and go. Its arguments are steps, run in order; see run(). */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 65536

__attribute__((noipa, section("hot"), aligned(PAGE))) void call(void) { asm volatile("nop"); }
asm(".pushsection hot, \"ax\"; .subsection 1; .balign 65536; .popsection");

__attribute__((noipa)) void cold(void) { asm volatile("nop"); }

#ifdef LPSTUB
/* Node's mark: the program may copy its code before it starts a thread. */
__attribute__((noipa, used, section("lpstub"))) void stub(void) { asm volatile("nop"); }
#endif

static void *spins(void *unused)
{
    for (;;)
        pthread_testcancel();
    return unused;
}

static void *sleeps(void *unused)
{
    pause();
    return NULL;
}

static void start_with_signals_blocked(pthread_t *thread, void *(*routine)(void *))
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_create(thread, NULL, routine, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Puts a copy of call() in its place, as programs do to get huge pages for their code. */
static void move(void)
{
    char *copy = mmap(0, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(copy, (void *)call, PAGE);
    if (mremap(copy, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, (void *)call) == MAP_FAILED)
        exit(3);
    mprotect((void *)call, PAGE, PROT_READ | PROT_EXEC);
}

static void *run(void *steps)
{
    pthread_t thread, worker = 0;
    for (char **word = steps; *word;) {
        const char *step = *word++;
#define IS(name) !strcmp(step, name)
        if (IS("count")) {
            for (int left = atoi(*word++); left--; cold())
                call();
        } else if (IS("wait")) { /* for a line, or the end of the input */
            char byte;
            puts("waiting");
            fflush(stdout);
            if (read(0, &byte, 1) < 0)
                exit(3);
        } else if (IS("thread")) { /* that blocks all signals and is never joined, as one of Node's */
            start_with_signals_blocked(&thread, sleeps);
        } else if (IS("worker")) {
            pthread_create(&worker, NULL, sleeps, NULL);
        } else if (IS("unstarted")) { /* a worker that looks as any thread does until it has first run */
            start_with_signals_blocked(&worker, spins);
        } else if (IS("join")) { /* the worker */
            pthread_cancel(worker);
            pthread_join(worker, NULL);
        } else if (IS("hand_over")) { /* the other steps to a new thread, and end this one */
            pthread_create(&thread, NULL, run, word);
            pthread_exit(NULL);
        } else if (IS("children")) { /* so many in turn, each of which makes one call */
            for (int left = atoi(*word++); left--; wait(NULL))
                if (!fork())
                    call(), _exit(0);
        } else if (IS("move")) {
            move();
        } else if (IS("exec")) { /* the other steps in a new run of this program */
            execv("/proc/thread-self/exe", word - 1);
        } else {
            exit(2);
        }
    }
    exit(0);
}

int main(int argc, char **argv) { run(argv + 1); }
