/* Calls leaf() by known paths, and has no frame pointers. Its arguments are steps, each with a number.
 * A step prints how often it has called leaf(). */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* Neither inlined nor, with the barrier at its end, left by a tail call. */
#define KEPT __attribute__((noipa))
#define BARRIER asm volatile("" : : : "memory")

static volatile long calls;

KEPT long leaf(long weight) { calls++; return weight; }
KEPT void direct(long times) { while (times--) leaf(3); }
KEPT int compare(const void *left, const void *right) { leaf(5); return *(int *)left - *(int *)right; }

KEPT void sorting(long count)
{
	int *numbers = malloc(count * sizeof(int));

	for (long n = 0; n < count; n++)
		numbers[n] = n * 7919 % 1009;
	qsort(numbers, count, sizeof(int), compare);
	free(numbers);
}

KEPT void handler(int signal) { leaf(1); BARRIER; }
KEPT void signalled(long times) { signal(SIGUSR1, handler); while (times--) raise(SIGUSR1); }
KEPT void *in_thread(void *times) { direct((long)times); return NULL; }
KEPT void threaded(long times) { pthread_t thread; pthread_create(&thread, NULL, in_thread, (void *)times); pthread_join(thread, NULL); }

/* Its frame is found through the frame pointer, and has pages that were never touched. */
KEPT void wide(long size) { char room[size]; asm volatile("" : : "r"(room) : "memory"); leaf(1); BARRIER; }
KEPT void deep(long depth) { if (depth) deep(depth - 1); else leaf(1); BARRIER; }

KEPT void nap(long milliseconds) { nanosleep(&(struct timespec){0, milliseconds * 1000000}, NULL); BARRIER; }
KEPT void short_sleeper(long times) { while (times--) nap(20); }
KEPT void long_sleeper(long times) { while (times--) nap(60); }
KEPT void no_sleeper(long times) { while (times--) nap(0); }

static long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Its step prints the nanoseconds that the sleeps took, in place of a count. */
KEPT void timed(void (*sleeper)(long), long times) { long began = now(); sleeper(times); calls += now() - began; }
KEPT void clocks(long milliseconds) { for (long end = now() + milliseconds * 1000000; now() < end;) BARRIER; }
KEPT void burn(void) { for (long turn = 0; turn < 1000000; turn++) BARRIER; }
KEPT void spins(long milliseconds) { for (long end = now() + milliseconds * 1000000; now() < end;) burn(); }
KEPT void asks(long times) { while (times--) syscall(SYS_getppid), calls++; }
KEPT void forks(long times) { while (times--) { if (!fork()) { asks(1); _exit(0); } wait(NULL); calls++; } }

KEPT void faults(long pages)
{
	volatile char *memory = mmap(NULL, pages * 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	madvise((void *)memory, pages * 4096, MADV_NOHUGEPAGE);
	while (pages--)
		memory[pages * 4096] = 1, calls++;
}

/* Generated code with a frame pointer, which calls its second argument. Its name has markup in it. */
KEPT void generated(long times)
{
#ifdef __x86_64__
	static const unsigned char code[] = {0x55, 0x48, 0x89, 0xe5, 0xff, 0xd6, 0x5d, 0xc3};
#else
	static const unsigned code[] = {0xa9bf7bfd, 0x910003fd, 0xd63f0020, 0xa8c17bfd, 0xd65f03c0};
#endif
	char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), path[40];

	memcpy(page, code, sizeof(code));
	__builtin___clear_cache(page, page + sizeof(code));
	sprintf(path, "/tmp/perf-%d.map", getpid());
	FILE *map = fopen(path, "w");
	fprintf(map, "%lx %zx </script><img src=x onerror=document.title=1>;jit\n", (long)page, sizeof(code));
	fclose(map);
	((void (*)(long, void (*)(long)))page)(times, direct);
	BARRIER;
}

int main(int argc, char **argv)
{
	static const struct { const char *name; void (*run)(long); int is_timed; } steps[] = {
		{"direct", direct}, {"sorting", sorting}, {"signalled", signalled}, {"threaded", threaded}, {"wide", wide},
		{"deep", deep}, {"clocks", clocks}, {"spins", spins}, {"asks", asks}, {"forks", forks}, {"faults", faults},
		{"generated", generated}, {"short", short_sleeper, 1}, {"long", long_sleeper, 1}, {"none", no_sleeper, 1},
	};

	for (char **word = argv + 1; word[0] && word[1]; word += 2) {
		calls = 0;
		if (!strcmp(*word, "pause")) {
			puts("paused");
			fflush(stdout);
			getchar();
		}
		for (unsigned n = 0; n < sizeof(steps) / sizeof(*steps); n++) {
			if (strcmp(*word, steps[n].name))
				continue;
			if (steps[n].is_timed)
				timed(steps[n].run, atol(word[1]));
			else
				steps[n].run(atol(word[1]));
			printf("%ld\n", calls);
		}
	}
}
