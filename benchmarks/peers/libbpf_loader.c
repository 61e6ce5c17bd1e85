/* Runs one job of libbpf_jobs.bpf.c:  libbpf_loader OBJECT JOB
 *
 * Prints a line once its programs are attached, and on SIGINT the sum of its counts. */
#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

static bool belongs_to(struct bpf_program *program, const char *job)
{
    const char *name = bpf_program__name(program);

    return !strncmp(name, job, strlen(job)) && !strncmp(name + strlen(job), "__", 2);
}

static unsigned long long sum_of(int map)
{
    unsigned long long key[3], count, sum = 0;

    for (void *previous = NULL; !bpf_map_get_next_key(map, previous, key); previous = key)
        if (!bpf_map_lookup_elem(map, key, &count))
            sum += count;
    return sum;
}

int main(int argc, char **argv)
{
    struct bpf_object *object = argc == 3 ? bpf_object__open(argv[1]) : NULL;
    struct bpf_program *program;
    sigset_t interrupt;

    if (!object)
        return 2;
    sigemptyset(&interrupt);
    sigaddset(&interrupt, SIGINT);
    sigprocmask(SIG_BLOCK, &interrupt, NULL);
    bpf_object__for_each_program(program, object)
        bpf_program__set_autoload(program, belongs_to(program, argv[2]));
    if (bpf_object__load(object))
        return 1;
    bpf_object__for_each_program(program, object)
        if (belongs_to(program, argv[2]) && !bpf_program__attach(program))
            return 1;
    puts("\"attached\"");
    fflush(stdout);
    sigwait(&interrupt, &(int){ 0 });
    printf("%llu\n", sum_of(bpf_object__find_map_fd_by_name(object, "counts")));
    return 0;
}
