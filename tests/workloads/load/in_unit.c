/* Runs a command that is in a cgroup from its birth, so that the cgroup's figures and the command's cover the same time.
 *
 *   in_unit CGROUP REPORT COMMAND...
 *
 * The file REPORT gets the page faults of the command and its children. The exit status is as a shell would give it. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/sched.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../need.h"

int main(int argc, char **argv)
{
    NEED(argc > 3);
    int cgroup = open(argv[1], O_RDONLY | O_DIRECTORY | O_CLOEXEC), status;
    struct clone_args birth = {.flags = CLONE_INTO_CGROUP, .exit_signal = SIGCHLD, .cgroup = cgroup};
    struct rusage used;

    pid_t child = syscall(SYS_clone3, &birth, sizeof(birth));
    NEED(child >= 0);
    if (!child)
        NEED(!execvp(argv[3], argv + 3));
    NEED(wait4(child, &status, 0, &used) == child);

    FILE *report = fopen(argv[2], "w");
    NEED(report && fprintf(report, "min_flt %ld\nmaj_flt %ld\n", used.ru_minflt, used.ru_majflt) > 0 && !fclose(report));
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}
