/* What a probe with the source `request` knows of connections, and of the call that it is reading. */

/* These equal `is_out` of the calls that carry requests. Nothing tells the side of a socketpair until one end asks. */
enum { SERVER, CLIENT, EITHER };

/* Where a connection is: at its socket, or at libssl's object for it in a process. Only `address` is the key. */
struct place {
    u64 address, pid;
};

/* Such objects lie at least 64 bytes apart, below 2^48. The key is positive, unlike the address of a socket. */
static __always_inline struct place place_in_libssl(u64 ssl, u64 pid)
{
    return (struct place){ ssl >> 6 ^ pid << 41, pid };
}

/* The two ends of a connection. */
struct ends {
    u64 sk, side, local_port, peer_port;
};

/* What is known of a connection that is not being followed. The last four only pass from a protocol to its caller. */
enum verdict { UNDECIDED, FOREIGN, TUNNEL, ENCRYPTED, IS_HTTP2, BEGINS_REQUEST, BEGINS_RESPONSE, LOOK_AGAIN };

/* An entry in the map OTHERS. Such a connection is looked at again each time that its direction turns. */
struct other {
    /* As in struct connection. */
    u64 identity;
    u8 verdict, was_out, turns, looks_left, has_gap;
    /* By `is_out`: a turn in that direction may have begun with a request, but could not be read. */
    u8 has_unread[2];
    struct ends ends;
    /* For a socket: libssl's object that has been seen to use it. */
    struct place tls;
};
_Static_assert(sizeof(struct other) == OTHER_SIZE, "the map is made for another size");

/* A parser may ask to see so many bytes in one piece, wherever the calls have cut them. */
enum { CARRY = 64 };
/* The state of each parser before the first byte of a message. */
enum { BETWEEN_MESSAGES };

/* One direction of a connection. Each may be read by another thread, so neither changes the other's. */
struct stream {
    /* The position of the first byte that has not been read. For TCP, its lower half is a sequence number. */
    u64 next, has_next;
    /* For a socket without such numbers: how many bytes its calls have passed, and whether one is under way. */
    u64 passed, is_in_call;
    /* So many bytes are passed over before the parser goes on. They need not be readable. */
    u64 skip;
    /* The position and the time of the message's first byte, and the time of the latest. */
    u64 mark, since, latest;
    /* It has had bytes that could not be followed. */
    u64 is_lost;
    /* These are the parser's. */
    u64 state, flags, number, count;
    /* The last `carried` bytes of `carry` have been read, but the parser has not taken them yet. */
    u64 carried;
    u64 carry[CARRY / 8];
};
enum { ASKS, ANSWERS };

enum { NOTES_AT_HAND = 16 };

/* An entry in the map CONNECTIONS. */
struct connection {
    /* It tells this connection from an earlier one at the same place, and from itself before a time without hooks.
     * Its upper half is the arena's epoch. The lower is a hash of a socket's ports, its inode, or libssl's process. */
    u64 identity;
    /* It is no longer followed, and OTHERS tells why. The entry stays, since another thread may be using it. */
    u64 is_dormant;
    /* A request has been recognised. Until then, what cannot be parsed is only another protocol. */
    u64 is_confirmed;
    /* It was taken up while earlier requests may have been under way, whose answers would be taken for later ones'. */
    u64 is_amid_others;
    struct ends ends;
    /* The queue of requests. Each waits as a start, under the key `id` plus its number. */
    u64 id, begun, ended;
    /* What a request's parser has noted for the response's. If the queue is longer, the rest are in the map NOTES. */
    u64 notes[NOTES_AT_HAND], spilled_notes;
    struct stream streams[2];
    /* The protocol's own. */
    u64 own[PROTOCOL_WORDS];
    /* The path, statement or name of the latest request, if the probe asks for it. `kind` is kept together with it. */
    u64 text_length, kind;
    char text[];
};
_Static_assert(sizeof(struct connection) == CONNECTION_SIZE, "the map is made for another size");

/* The bytes of one call, on their way into or out of a connection. */
struct passage {
    struct place place;
    u64 identity, sk;
    u64 is_out, length;
    /* The hook is at the call's entry, so fewer bytes may go than it offers. */
    u32 is_entry;
    /* For TCP, the sequence number of its first byte. */
    u32 is_numbered;
    u64 position;
};

/* What a step of a parser asks to have done with the request under REQUEST_KEY. */
enum action { NO_ACTION, BEGIN_REQUEST, END_REQUEST, DROP_REQUEST };
/* The books for a request that is not recorded, and those for gaps. */
enum loss { NO_LOSS, UNANSWERED, QUEUE_FULL, OUT_OF_SYNC, UNREADABLE, NO_REQUEST };
enum gap { NO_GAP, GAP_TLS, GAP_HTTP2, GAP_UNPARSED, GAP_UNTRACKED, GAP_LATE };

/* So many bytes are read at a time. The window has room for any index that the verifier has to reckon with. */
enum { CHUNK = 256, WINDOW_INDICES = 512 };

/* The working memory of one call, at the start of a scratch block. The frame of its routines follows. */
struct work {
    /* What a probe's expressions read. probes/protocols/ has the positions. */
    u64 values[REQUEST_VALUES];
    /* The bytes of `window` from `at` to `end` wait for the parser. `next` is the position of the byte after them. */
    u64 at, end, next;
    /* So many more of the call's bytes lie `offset` past the start of a segment of memory, and in later segments. */
    u64 left, offset, segment, segment_size;
    /* The address of that segment's struct iovec, or 0 if there is only one. */
    u64 vector, is_readable;
    u64 is_asking;
    /* Of the socket: it waits for nothing, it may have had bytes from its peer, and it belongs to no process. */
    u64 is_quiet, has_received, is_the_kernels;
    /* What has come of the call. */
    u64 action, drop, failure, verdict, is_done;
    /* What is to be booked for the connection as a whole. */
    u64 loss, gap;
    struct passage call;
    struct other other;
    /* The key and the value for a call on a map. */
    u64 key[2], value;
    u8 window[WINDOW_INDICES + CHUNK + 2 * CARRY];
};
_Static_assert(sizeof(struct work) == WORK_SIZE, "the scratch blocks are laid out for another size");

/* What a hook hands to its routines. It lies on the stack, where the verifier keeps track of its members. */
struct run {
    char *context;
    struct work *W;
    struct connection *C;
    struct stream *S;
};

/* What a parser works with. `keeps` has the flags KEEPS_TEXT and KEEPS_SIZE, for what the probe asks for. */
struct parser {
    struct run *run;
    struct work *W;
    struct connection *C;
    struct stream *S;
    int keeps;
};
