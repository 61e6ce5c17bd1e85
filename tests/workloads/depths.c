/* Calls leaf() once by each of several ways. With an argument, its first thread ends, and another waits for a line. */
#include <alloca.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))
#define INLINED static inline __attribute__((always_inline))
/* After a call, this keeps it from becoming a jump. */
#define STAY __asm__ volatile("" ::: "memory")

KEPT void leaf(void) { __asm__ volatile("nop"); }

INLINED void inner(void) {
    leaf(); /* in inner */
    STAY;
}

INLINED void outer(void) {
    inner(); /* in outer */
    STAY;
}

KEPT void plain(void) {
    outer(); /* in plain */
    STAY;
}

KEPT void growing(int size) {
    volatile char *room = alloca(size);
    room[0] = 1;
    leaf();
    STAY;
}

KEPT int compare(const void *one, const void *other) {
    static int calls;
    if (!calls++) leaf();
    return *(const int *)one - *(const int *)other;
}

KEPT void sorting(void) {
    int numbers[] = {3, 1, 2};
    qsort(numbers, 3, sizeof(int), compare);
    STAY;
}

KEPT void handler(int number) {
    leaf();
    STAY;
}

KEPT void signalled(void) {
    signal(SIGUSR1, handler);
    raise(SIGUSR1);
    STAY;
}

KEPT void *in_thread(void *waits) {
    if (waits) getchar();
    leaf();
    if (waits) getchar();
    return NULL;
}

int main(int count, char **arguments) {
    pthread_t thread;
    pthread_create(&thread, NULL, in_thread, arguments[1]);
    if (arguments[1]) pthread_exit(NULL);
    pthread_join(thread, NULL);
    plain();
    growing(100 * count);
    sorting();
    signalled();
    usleep(1);
    puts("paused");
    fflush(stdout);
    getchar();
    return 0;
}
