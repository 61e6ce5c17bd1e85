/* Opens files through io_uring, and prints how many of the opens failed.
 *
 *   ring_opens COUNT NEW_FILE
 *
 * Creating NEW_FILE succeeds, though the kernel's first try of it ends with EAGAIN. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <liburing.h>
#include <unistd.h>

#include "../need.h"

static const char BELOW_A_FILE[] = "/dev/null/file";
static struct io_uring ring;

/* Submits the request that has been prepared, and returns its result. */
static int result_of(struct io_uring_sqe *request, int flags)
{
    struct io_uring_cqe *completion;

    io_uring_sqe_set_flags(request, flags);
    NEED(io_uring_submit(&ring) == 1 && !io_uring_wait_cqe(&ring, &completion));
    int result = completion->res;
    io_uring_cqe_seen(&ring, completion);
    return result;
}

int main(int argc, char **argv)
{
    struct open_how how = {.flags = O_RDONLY};
    struct io_uring_sqe *request;
    int failures = 0;

    NEED(argc == 3 && !io_uring_queue_init(4, &ring, 0));
    for (int round = 0; round < atoi(argv[1]); round++) {
        /* Every other round goes to the ring's worker threads. */
        int flags = round % 2 ? IOSQE_ASYNC : 0;

        io_uring_prep_openat(request = io_uring_get_sqe(&ring), AT_FDCWD, BELOW_A_FILE, O_RDONLY, 0);
        failures += result_of(request, flags) == -ENOTDIR;
        io_uring_prep_openat2(request = io_uring_get_sqe(&ring), AT_FDCWD, BELOW_A_FILE, &how);
        failures += result_of(request, flags) == -ENOTDIR;
        io_uring_prep_openat(request = io_uring_get_sqe(&ring), AT_FDCWD, argv[2], O_WRONLY | O_CREAT, 0600);
        NEED(!close(result_of(request, flags)) && !unlink(argv[2]));
    }
    printf("%d\n", failures);
}
