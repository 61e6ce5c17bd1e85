/* Times requests on a TCP connection over loopback, for a guest in which one nanosecond is one instruction.
 *
 *   requests PROTOCOL COUNT [PAUSE_US]
 *
 * One thread plays both ends, with the bytes and the calls of real programs. It prints the least time that the client's
 * two calls have taken, and then that of the server's. With a pause, it sleeps after each request. */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "timing.h"

#define BYTES(text) { text, sizeof(text) - 1 }

static char page[615];

static const struct exchange {
    const char *protocol;
    int type;
    struct iovec request, response[2];
} exchanges[] = {
    /* wrk and nginx. */
    { "http", SOCK_STREAM, BYTES("GET / HTTP/1.1\r\nHost: 127.0.0.1:8080\r\n\r\n"),
      { BYTES("HTTP/1.1 200 OK\r\nServer: nginx/1.22.1\r\nDate: Mon, 04 Jan 2027 10:00:00 GMT\r\n"
              "Content-Type: text/html\r\nContent-Length: 615\r\nLast-Modified: Mon, 04 Jan 2027 09:00:00 GMT\r\n"
              "Connection: keep-alive\r\nETag: \"6b3b5490-267\"\r\nAccept-Ranges: bytes\r\n\r\n"),
        { page, sizeof(page) } } },
    /* redis-benchmark -t set. */
    { "redis", SOCK_STREAM, BYTES("*3\r\n$3\r\nSET\r\n$16\r\nkey:__rand_int__\r\n$3\r\nxxx\r\n"),
      { BYTES("+OK\r\n") } },
    /* pgbench -S. */
    { "postgres", SOCK_STREAM, BYTES("Q\0\0\0\75SELECT abalance FROM pgbench_accounts WHERE aid = 12345;\0"),
      { BYTES("T\0\0\0\41\0\1abalance\0\0\0\100\15\0\3\0\0\0\27\0\4\377\377\377\377\0\0"
              "D\0\0\0\13\0\1\0\0\0\0010" "C\0\0\0\15SELECT 1\0" "Z\0\0\0\5I") } },
    /* glibc and dnsmasq. */
    { "dns", SOCK_DGRAM, BYTES("\22\64\1\0\0\1\0\0\0\0\0\0\3www\7example\3com\0\0\1\0\1"),
      { BYTES("\22\64\205\200\0\1\0\1\0\0\0\0\3www\7example\3com\0\0\1\0\1\300\14\0\1\0\1\0\0\0\0\0\4\177\0\0\1") } },
    /* MySQL's "select 1", and a datagram of StatsD's with its echo. */
    { "other", SOCK_STREAM, BYTES("\11\0\0\0\3select 1"), { BYTES("\7\0\0\1\0\0\0\2\0\0\0") } },
    { "other_udp", SOCK_DGRAM, BYTES("shop.orders:1|c"), { BYTES("shop.orders:1|c") } },
};

static void connect_both(int type, int *client, int *server)
{
    struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };

    *server = checked(socket(AF_INET, type, 0), "socket");
    *client = checked(socket(AF_INET, type, 0), "socket");
    checked(bind(*server, (void *)&address, sizeof(address)), "bind");
    checked(getsockname(*server, (void *)&address, &(socklen_t){ sizeof(address) }), "getsockname");
    if (type == SOCK_STREAM)
        checked(listen(*server, 1), "listen");
    checked(connect(*client, (void *)&address, sizeof(address)), "connect");
    if (type == SOCK_STREAM)
        *server = checked(accept(*server, NULL, NULL), "accept");
}

int main(int argc, char **argv)
{
    const struct exchange *each = exchanges, *end = exchanges + sizeof(exchanges) / sizeof(*exchanges);
    long of_client = 1L << 62, of_server = 1L << 62;
    static char buffer[4096];
    int client, server;

    while (argc >= 3 && each < end && strcmp(each->protocol, argv[1]))
        each++;
    if (argc < 3 || each == end)
        return 2;
    connect_both(each->type, &client, &server);
    for (int count = atoi(argv[2]); count > 0; count--) {
        struct sockaddr_in sender;
        struct msghdr response = { .msg_iov = (void *)each->response, .msg_iovlen = each->response[1].iov_len ? 2 : 1 };
        socklen_t size = sizeof(sender);
        long began = now();

        checked(write(client, each->request.iov_base, each->request.iov_len), "write");
        long asked = now();

        checked(recvfrom(server, buffer, sizeof(buffer), 0, (void *)&sender, &size), "recvfrom");
        if (response.msg_iovlen > 1)
            checked(sendmsg(server, &response, 0), "sendmsg");
        else
            checked(sendto(server, each->response->iov_base, each->response->iov_len, 0, (void *)&sender, size), "send");
        long answered = now();

        checked(read(client, buffer, sizeof(buffer)), "read");
        long client_time = now() - answered + asked - began;

        of_client = client_time < of_client ? client_time : of_client;
        of_server = answered - asked < of_server ? answered - asked : of_server;
        if (argc > 3)
            usleep(atoi(argv[3]));
    }
    printf("%ld %ld\n", of_client, of_server);
    return 0;
}
