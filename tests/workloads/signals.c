/* Plain C that a return probe would kill or miscount. It prints how often each function has returned. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PROBED __attribute__((noipa))

static volatile int handled, descended;
static char *upper_stack;

PROBED void in_handler(void) { handled++; }
static void handle(int signal) { in_handler(); }

PROBED void interrupted(void) { syscall(SYS_tgkill, getpid(), syscall(SYS_gettid), SIGUSR1); handled += 0; }

/* The handler's stack lies above this thread's, so the kernel takes the interrupted call for abandoned. */
static void *take_signals(void *unused)
{
	stack_t stack = {.ss_sp = upper_stack, .ss_size = 65536};

	sigaltstack(&stack, NULL);
	for (int n = 0; n < 10; n++)
		interrupted();
	return NULL;
}

PROBED void descend(int depth)
{
	if (depth > 1)
		descend(depth - 1);
	descended++;
}

int main(void)
{
	char stack[65536];
	pthread_t thread;

	upper_stack = stack;
	sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handle, .sa_flags = SA_ONSTACK}, NULL);
	pthread_create(&thread, NULL, take_signals, NULL);
	pthread_join(thread, NULL);
	descend(200);
	printf("%d %d\n", handled, descended);
}
