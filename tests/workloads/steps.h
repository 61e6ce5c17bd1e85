/* What the programs share that act as one unit, and are run as: PROGRAM CGROUP STEP COUNT [PATH] */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "need.h"

#define REPEAT(times) for (int i = 0; i < (times); i++)

enum { PAGE = 4096, MIB = 1 << 20, MOST_SOCKETS = 64 };

static const char *cgroup, *path;
static int count;
static char page[PAGE] __attribute__((aligned(PAGE)));

static void put(const char *folder, const char *name, const char *text)
{
    char file[512];

    snprintf(file, sizeof(file), "%s/%s", folder, name);
    int fd = open(file, O_WRONLY);
    NEED(write(fd, text, strlen(text)) > 0);
    close(fd);
}

static void join(void) { put(cgroup, "cgroup.procs", "0"); }
static inline void stand_by(void) { put(cgroup, "../bystander.service/cgroup.procs", "0"); }

/* Returns the signal that ended the child, or 0. */
static int reap(pid_t child)
{
    int status;

    NEED(waitpid(child, &status, 0) == child);
    NEED(WIFSIGNALED(status) || WEXITSTATUS(status) == 0);
    return WIFSIGNALED(status) ? WTERMSIG(status) : 0;
}

/* A step that `joins_later` must first do something outside the unit. */
struct step {
    const char *name;
    void (*run)(void);
    int joins_later;
};
#define STEP(function, ...) {#function, function, __VA_ARGS__}

/* The list ends with an empty step. */
static int run_step(const struct step *steps, int argc, char **argv)
{
    for (; argc >= 4 && steps->name; steps++) {
        if (strcmp(argv[2], steps->name))
            continue;
        cgroup = argv[1], count = atoi(argv[3]), path = argv[4];
        if (!steps->joins_later)
            join();
        steps->run();
        return 0;
    }
    fprintf(stderr, "usage: %s CGROUP STEP COUNT [PATH]\n", argv[0]);
    return 2;
}
