"""Talks TLS to itself with Python's ssl, which uses OpenSSL's newer calls. It prints the bytes that it sent."""

import socket
import ssl
import threading

contexts = [ssl.SSLContext(protocol) for protocol in (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT)]
for context in contexts:
    # Anonymous ciphers need no certificate.
    context.check_hostname, context.verify_mode, context.maximum_version = False, ssl.CERT_NONE, ssl.TLSVersion.TLSv1_2
    context.set_ciphers("AECDH:@SECLEVEL=0")
server_end, client_end = socket.socketpair()


def receive():
    with contexts[0].wrap_socket(server_end, server_side=True) as server:
        while server.recv(3000):
            pass


receiver = threading.Thread(target=receive)
receiver.start()
with contexts[1].wrap_socket(client_end) as client:
    print(sum(client.send(bytes(size)) for size in (1, 100, 5000, 40000)))
receiver.join()
