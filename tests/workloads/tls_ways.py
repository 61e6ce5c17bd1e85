"""tls_ways.py LIBSSL CERTIFICATE: sends bytes in each way that OpenSSL has without a socket, and prints how many."""

import ctypes
import sys
from ctypes import byref, c_size_t, c_void_p

library, certificate = ctypes.CDLL(sys.argv[1]), sys.argv[2].encode()
data, count = ctypes.create_string_buffer(20000), c_size_t()
PEM, BIO_C_SET_SSL, EARLY_DATA_FINISHED = 1, 109, 2


def made_by(name, *arguments):
    function = getattr(library, name)
    function.restype = c_void_p
    return c_void_p(function(*arguments))


serving, asking = (made_by("SSL_CTX_new", made_by("TLS_method")) for _ in range(2))
library.SSL_CTX_use_certificate_file(serving, certificate, PEM)
library.SSL_CTX_use_PrivateKey_file(serving, certificate, PEM)
library.SSL_CTX_set_max_early_data(serving, 16384)


def connection():
    ends, pipes = (made_by("SSL_new", asking), made_by("SSL_new", serving)), (c_void_p(), c_void_p())
    library.BIO_new_bio_pair(byref(pipes[0]), c_size_t(65536), byref(pipes[1]), c_size_t(65536))
    for end, pipe in zip(ends, pipes, strict=True):
        library.SSL_set_bio(end, pipe, pipe)
    library.SSL_set_connect_state(ends[0])
    library.SSL_set_accept_state(ends[1])
    return ends


def as_bio(end):
    bio = made_by("BIO_new", made_by("BIO_f_ssl"))
    library.BIO_ctrl(bio, BIO_C_SET_SSL, ctypes.c_long(0), end)
    return bio


def counted(name, end, size, *flags):
    """The bytes of a call that leaves their number where its last argument points."""
    assert getattr(library, name)(end, data, c_size_t(size), *flags, byref(count)) == 1
    return count.value


client, server = connection()
for end in (client, server) * 4:
    library.SSL_do_handshake(end)
sizes = [(library.SSL_write(server, data, 1), library.SSL_peek(client, data, 9), library.SSL_read(client, data, 9))]
sizes.append((counted("SSL_write_ex", client, 20), counted("SSL_read_ex", server, 999)))
if hasattr(library, "SSL_write_ex2"):
    sizes.append((counted("SSL_write_ex2", client, 300, ctypes.c_uint64(0)), library.SSL_read(server, data, 999)))
sizes.append((library.BIO_write(as_bio(client), data, 4000), library.BIO_read(as_bio(server), data, 9999)))
assert library.BIO_read(as_bio(server), data, 9) < 0

session = made_by("SSL_get1_session", client)
client, server = connection()
library.SSL_set_session(client, session)
sizes.append((counted("SSL_write_early_data", client, 10000), counted("SSL_read_early_data", server, 20000)))
library.SSL_read_early_data(server, data, c_size_t(9), byref(count))
library.SSL_do_handshake(client)
assert library.SSL_read_early_data(server, data, c_size_t(9), byref(count)) == EARLY_DATA_FINISHED

assert all(len(set(each)) == 1 for each in sizes), sizes
print(sum(each[0] for each in sizes))
