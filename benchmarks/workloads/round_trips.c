/* Times TCP round trips on loopback, for a guest in which one nanosecond is one instruction.
 *
 *   round_trips PASSES
 *
 * Two processes hand one byte back and forth. A pass is 1,000 round trips, and its time is printed as a line. */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "timing.h"

enum { ROUND_TRIPS = 1000 };

static int without_delay(int connection)
{
    checked(setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)), "setsockopt");
    return connection;
}

static void echo(int connection)
{
    char byte;

    while (checked(read(connection, &byte, 1), "read"))
        checked(write(connection, &byte, 1), "write");
}

int main(int argc, char **argv)
{
    struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
    int listener = checked(socket(AF_INET, SOCK_STREAM, 0), "socket");
    char byte = 0;

    if (argc != 2)
        return 2;
    checked(bind(listener, (void *)&address, sizeof(address)), "bind");
    checked(listen(listener, 1), "listen");
    checked(getsockname(listener, (void *)&address, &(socklen_t){ sizeof(address) }), "getsockname");
    if (!checked(fork(), "fork")) {
        echo(without_delay(checked(accept(listener, NULL, NULL), "accept")));
        return 0;
    }
    int connection = without_delay(checked(socket(AF_INET, SOCK_STREAM, 0), "socket"));

    checked(connect(connection, (void *)&address, sizeof(address)), "connect");
    for (int pass = atoi(argv[1]); pass > 0; pass--) {
        long began = now();

        for (int trip = 0; trip < ROUND_TRIPS; trip++) {
            checked(write(connection, &byte, 1), "write");
            checked(read(connection, &byte, 1), "read");
        }
        printf("%ld\n", now() - began);
    }
    close(connection);
    wait(NULL);
    return 0;
}
