/* The hooks of a probe with the source `request`. probes/sources/request.py says where each goes.
 *
 * Beside the names of helpers.h, each such program defines:
 *   PROTOCOL(name)   the protocol's function of that name
 *   KEEPS, IS_IN_ORDER and FOLLOWS_TLS
 *   AT_...           where this kernel has the members of its structs, and its numbers for the kinds of iov_iter */

static u64 (*const as_tcp_socket)(u64) = (void *)137;

enum { PEEKS = 0x2, OUT_OF_BAND = 0x1, FROM_ERROR_QUEUE = 0x2000, HAS_SHUT_DOWN_RECEIVING = 1 };
enum { FAMILY_IPV4 = 2, FAMILY_IPV6 = 10, PROTOCOL_TCP = 6, PROTOCOL_UDP = 17 };
enum { BROKEN_PIPE = -32, CONNECTION_RESET = -104 };
enum { TYPE_STREAM = 1, PACKET_OUTGOING = 4, PACKET_TYPES = 8 };
enum { STATE_ESTABLISHED = 1, STATE_CLOSE_WAIT = 8, UDP_HEADER_SIZE = 8, IPV4_HEADER_SIZE = 20, IPV6_HEADER_SIZE = 40 };

#define HOW ((struct following){ PROTOCOL(look), IS_IN_ORDER, FOLLOWS_TLS, A->blank })
#define EPOCH (ONCE(A->epoch) << 32)

/* The number of the inode of a struct socket. The kernel's own have none. */
#define INODE_OF(socket) ({ \
    u64 file_ = KNOWN_FIELD(u64, socket, AT_SOCKET_FILE); \
    u64 inode_ = file_ ? KNOWN_FIELD(u64, file_, AT_FILE_INODE) : 0; \
    inode_ ? KNOWN_FIELD(u32, inode_, AT_INODE_NUMBER) : 0; \
})

#define HINT_FOR(address) (&A->hints[INDEX_OF_HASH(address, A->hints)])

/* Declare `call`, for bytes that pass a connection, and its `hint`. Leave if that is foreign. */
#define CALL_AT(where, own_identity, ...) \
    struct passage call = { .place = where, .identity = EPOCH | (own_identity), __VA_ARGS__ }; \
    u64 *hint = HINT_FOR(call.place.address); \
    if (ONCE(*hint) == hint_of_foreign(&call)) \
        return 0
#define CALL_ON_SOCKET(socket, own_identity, ...) \
    CALL_AT((struct place){ PLAIN(socket) }, own_identity, .sk = PLAIN(socket), __VA_ARGS__)
#define CALL_ON_TCP(socket, ...) \
    CALL_ON_SOCKET(socket, KNOWN_FIELD(u32, socket, AT_SK_HASH), .is_numbered = 1, __VA_ARGS__)

/* Declare `run` and `W`, in a scratch block. If there is none, the connection's next call finds bytes missing. */
#define BEGIN_WORK() \
    struct scratch *block; \
    if (!CLAIM(block)) { \
        BOOK(untracked); \
        return 0; \
    } \
    struct work *W = (void *)block->words; \
    OPAQUE(W); \
    struct run run = { ctx, W }; \
    begin_work(W)

#define FINISH_WORK() do { \
    finish_work(&run); \
    RELEASE((struct scratch *)((u64 *)run.W - 1)); \
    return 0; \
} while (0)

/* Say where a call's bytes are: in one piece, out of reach, or in the iov_iter that lies `at` in a struct.
 * The kernel has advanced that by `done` bytes. */
#define IN_MEMORY(address) \
    (W->segment = (address), W->segment_size = 1ULL << 62, W->offset = W->vector = 0, W->is_readable = 1)
#define OUT_OF_REACH() (W->is_readable = 0)
#define IN_ITERATOR(holder, at, done) do { \
    u64 kind_ = KNOWN_FIELD(u8, holder, (at) + AT_ITER_KIND); \
    u64 memory_ = PLAIN(KNOWN_FIELD(u64, holder, (at) + AT_ITER_MEMORY)); \
    IN_MEMORY(memory_); \
    W->offset = KNOWN_FIELD(u64, holder, (at) + AT_ITER_OFFSET) - (done); \
    if (kind_ != ITER_IN_ONE_PIECE) { \
        /* As if it stood in an empty segment beside the kernel's, which may be past the last. */ \
        W->vector = FAILED(W->offset) ? memory_ : memory_ - IOVEC_SIZE; \
        W->segment_size = 0; \
        W->is_readable = kind_ == ITER_IN_SEGMENTS; \
    } \
} while (0)
#define IN_MESSAGE(message, size) \
    IN_ITERATOR(message, AT_MESSAGE_ITER, (size) - KNOWN_FIELD(u64, message, AT_MESSAGE_ITER + AT_ITER_COUNT))

/* Read the bytes of `call`, which are where the statement says. A request among them began at `since`, or now. */
#define FOLLOW(say_where, since) do { \
    int is_entry_of_tcp_ = call.is_entry && call.is_numbered; \
    word = call.place.address; \
    struct connection *C = map_lookup(MAP(CONNECTIONS_MAP), &word); \
    if (is_entry_of_tcp_) \
        ONCE(*hint) = hint_of_done(&call); \
    int is_followed_ = is_followed(C, &call); \
    if (!(is_followed_ ? has_new_bytes(C, &call) : deserves_look(&call, hint, &word))) \
        return 0; \
    if (is_entry_of_tcp_) \
        ONCE(*hint) = 0; \
    BEGIN_WORK(); \
    W->call = call; \
    say_where; \
    W->values[REQUEST_OWNER] = call.place.pid; \
    W->values[REQUEST_TIME] = now(); \
    W->values[REQUEST_ENTERED] = (since); \
    run.C = C; \
    follow(&run, &call, is_followed_); \
    if (is_entry_of_tcp_ && !W->left) \
        ONCE(*hint) = hint_of_done(&call); \
    FINISH_WORK(); \
} while (0)

#define LENGTH_OF(result) ((s32)(result) > 0 ? (u32)(result) : 0)

/* A send has failed for good. So a response that would end with its connection has been cut short. */
#define LOSE_RESPONSE_IF_BROKEN(result) do { \
    word = call.place.address; \
    struct connection *broken_ = (s32)(result) == BROKEN_PIPE || (s32)(result) == CONNECTION_RESET \
        ? map_lookup(MAP(CONNECTIONS_MAP), &word) : 0; \
    if (broken_ && broken_->ends.side == SERVER) \
        broken_->streams[ANSWERS].is_lost = 1; \
} while (0)

/* TCP. */

#define TCP_FIELD(sk, at) ({ \
    u64 tcp_ = as_tcp_socket(sk); \
    if (!tcp_) \
        return 0; \
    KNOWN_FIELD(u32, tcp_, at); \
})

/* A socket with a backlog has it from its listener. Before the connection stands, a send may well fail. */
#define TCP_SEND_ENTRY(sk, message, size) do { \
    if (KNOWN_FIELD(u32, sk, AT_SK_BACKLOG)) \
        return 0; \
    CALL_ON_TCP(sk, .is_out = 1, .length = LENGTH_OF(size), .is_entry = 1); \
    u64 state_ = KNOWN_FIELD(u8, sk, AT_SK_STATE); \
    if (state_ != STATE_ESTABLISHED && state_ != STATE_CLOSE_WAIT) \
        return 0; \
    call.position = TCP_FIELD(sk, AT_TCP_SENT); \
    FOLLOW(IN_MESSAGE(message, size), 0); \
} while (0)

/* A call has passed so many bytes, and the member `at` of the socket has the number of the next. */
#define TCP_PASSED(sk, out, at, result, say_where) do { \
    CALL_ON_TCP(sk, .is_out = (out), .length = LENGTH_OF(result)); \
    if ((out) && ONCE(*hint) == hint_of_done(&call)) { \
        ONCE(*hint) = 0; \
        return 0; \
    } \
    if (!call.length) { \
        if (out) \
            LOSE_RESPONSE_IF_BROKEN(result); \
        return 0; \
    } \
    call.position = (u32)(TCP_FIELD(sk, at) - call.length); \
    FOLLOW(say_where, 0); \
} while (0)

#define TCP_SEND_EXIT(sk, message, size, result) TCP_PASSED(sk, 1, AT_TCP_SENT, result, IN_MESSAGE(message, size))
#define TCP_SEND_PAGE(sk, result) TCP_PASSED(sk, 1, AT_TCP_SENT, result, OUT_OF_REACH())

#define SK_OF(socket) ({ \
    u64 sk_ = KNOWN_FIELD(u64, socket, AT_SOCKET_SK); \
    if (!sk_) \
        return 0; \
    sk_; \
})
#define TCP_SPLICE(socket, result) do { \
    u64 sk = SK_OF(socket); \
    TCP_PASSED(sk, 0, AT_TCP_READ, result, OUT_OF_REACH()); \
} while (0)

/* The copy of one packet's bytes. A hook on the whole call would miss one that was waiting before the probe came.
 * Its control block begins with its first sequence number. An outgoing packet is from the queue of errors. */
#define TCP_RECEIVE(skb, offset, iterator, size, result) do { \
    u64 sk = KNOWN_FIELD(u64, skb, AT_SKB_SK); \
    if ((s32)(result) || !sk) \
        return 0; \
    CALL_ON_TCP(sk, .length = LENGTH_OF(size)); \
    if (KNOWN_FIELD(u16, sk, AT_SK_PROTOCOL) != PROTOCOL_TCP || KNOWN_FIELD(u16, sk, AT_SK_TYPE) != TYPE_STREAM \
        || KNOWN_FIELD(u8, skb, AT_SKB_PACKET_TYPE) % PACKET_TYPES == PACKET_OUTGOING) \
        return 0; \
    call.position = (u32)(KNOWN_FIELD(u32, skb, AT_SKB_CONTROL) + (offset)); \
    FOLLOW(IN_ITERATOR(iterator, 0, call.length), 0); \
} while (0)

/* Multipath TCP passes none of those hooks. Each such connection is a gap. */
#define MULTIPATH_SEND(sk) do { \
    CALL_ON_TCP(sk, .is_out = 1, .length = 1); \
    if (!deserves_look(&call, hint, &word)) \
        return 0; \
    BEGIN_WORK(); \
    W->call = call; \
    recall(&run); \
    count_gap(W, GAP_UNPARSED); \
    W->other.verdict = FOREIGN; \
    set_ends(W, &W->other.ends); \
    remember(W); \
    FINISH_WORK(); \
} while (0)

/* Unix sockets. They have no sequence numbers, so the entry of a call notices that the last exit has been skipped. */

#define UNIX_PASSED(socket, say_where, result, ...) do { \
    u64 sk = SK_OF(socket); \
    CALL_ON_SOCKET(sk, INODE_OF(socket), .length = LENGTH_OF(result), __VA_ARGS__); \
    if (call.is_out) \
        LOSE_RESPONSE_IF_BROKEN(result); \
    FOLLOW(say_where, 0); \
} while (0)

#define UNIX_SEND_ENTRY(socket, message, size) \
    UNIX_PASSED(socket, IN_MESSAGE(message, size), size, .is_out = 1, .is_entry = 1)
#define UNIX_SEND_EXIT(socket, message, size, result) \
    UNIX_PASSED(socket, IN_MESSAGE(message, size), result, .is_out = 1)
#define UNIX_SEND_PAGE(socket, result) UNIX_PASSED(socket, OUT_OF_REACH(), result, .is_out = 1)

/* `reading` is a struct unix_stream_read_state. */
#define UNIX_READ(reading, say_where, ...) do { \
    u64 socket = KNOWN_FIELD(u64, reading, AT_READING_SOCKET); \
    u64 message = KNOWN_FIELD(u64, reading, AT_READING_MESSAGE); \
    if (KNOWN_FIELD(u32, reading, AT_READING_FLAGS) & (PEEKS | OUT_OF_BAND)) \
        return 0; \
    UNIX_PASSED(socket, say_where, __VA_ARGS__); \
} while (0)

#define UNIX_RECEIVE_ENTRY(reading) UNIX_READ(reading, OUT_OF_REACH(), 0, .is_entry = 1)
#define UNIX_RECEIVE(reading, result) \
    UNIX_READ(reading, IN_ITERATOR(message, AT_MESSAGE_ITER, call.length), result, .is_out = 0)
#define UNIX_SPLICE(reading, result) UNIX_READ(reading, OUT_OF_REACH(), result, .is_out = 0)

/* Closing. */

#define CLOSE(key, has_seen_all) do { \
    ONCE(*HINT_FOR((key)->address)) = 0; \
    if (!map_lookup(MAP(CONNECTIONS_MAP), key) && !map_lookup(MAP(OTHERS_MAP), key)) \
        return 0; \
    BEGIN_WORK(); \
    W->call.place = *(key); \
    close_other(W); \
    close_connection(&run, PROTOCOL(close), W->call.place.pid || (has_seen_all), KEEPS); \
    FINISH_WORK(); \
} while (0)

#define CLOSE_SOCKET(socket) do { \
    u64 sk = SK_OF(socket); \
    struct place place = { PLAIN(sk) }; \
    u64 is_drained = !KNOWN_FIELD(u32, sk, AT_SK_UNREAD); \
    CLOSE(&place, is_drained && KNOWN_FIELD(u8, sk, AT_SK_SHUTDOWN) & HAS_SHUT_DOWN_RECEIVING); \
} while (0)

/* libssl. An object is used by one thread at a time, so all is read at the calls' returns. */

#define TLS_ENTRY(ssl, buffer, count_address) do { \
    struct tls_call call = { ssl, buffer, count_address, now() }; \
    word = pid_and_tid(); \
    map_update(MAP(TLS_CALLS_MAP), &word, &call, 0); \
    return 0; \
} while (0)

/* An object is given its socket. Its first read may need none, if it has read ahead during the handshake. */
#define TLS_SET_SOCKET(ssl, socket, own_identity) do { \
    if (!(socket)) \
        return 0; \
    struct passage call = { .place = { socket }, .identity = EPOCH | (own_identity), .sk = (socket) }; \
    BEGIN_WORK(); \
    W->call = call; \
    recall(&run); \
    hand_to_libssl(W, ssl); \
    ONCE(*HINT_FOR(W->other.tls.address)) = 0; \
    remember(W); \
    FINISH_WORK(); \
} while (0)

/* The result is the number of bytes, unless the call has been given an address for that.
 * A read whose entry has not been seen was waiting before the hooks came. One write may be inside another. */
#define TLS_EXIT(out, is_readable, result) do { \
    word = pid_and_tid(); \
    u64 pid_ = word >> 32, length_ = LENGTH_OF(result); \
    struct tls_call *entered_ = map_lookup(MAP(TLS_CALLS_MAP), &word); \
    if (!entered_) { \
        if (length_ && !(out)) \
            BOOK(hooked_late); \
        return 0; \
    } \
    struct tls_call began_ = *entered_; \
    map_delete(MAP(TLS_CALLS_MAP), &word); \
    if (length_ && began_.count_address) { \
        read_user(&word, 8, began_.count_address); \
        length_ = LENGTH_OF(word); \
    } \
    CALL_AT(place_in_libssl(began_.ssl, pid_), pid_, .is_out = (out), .length = length_); \
    FOLLOW((is_readable) ? IN_MEMORY(began_.buffer) : OUT_OF_REACH(), (out) ? began_.since : 0); \
} while (0)

#define TLS_FREE(ssl) do { \
    struct place place = place_in_libssl(ssl, pid_and_tid() >> 32); \
    CLOSE(&place, 1); \
} while (0)
