/* With this library in LD_PRELOAD, a program gets Multipath TCP whenever it asks for TCP. */
#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

int socket(int family, int type, int protocol)
{
    int is_stream = (type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) == SOCK_STREAM;
    int is_tcp = (family == AF_INET || family == AF_INET6) && is_stream && (!protocol || protocol == IPPROTO_TCP);

    return syscall(SYS_socket, family, type, is_tcp ? IPPROTO_MPTCP : protocol);
}
