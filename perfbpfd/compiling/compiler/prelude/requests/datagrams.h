/* The hooks for a protocol that also goes over UDP. Each datagram is one message.
 *
 * Many threads may share a socket, so the parser's state is in an entry of CONNECTIONS that belongs to the scratch
 * block. The socket's own entry, its home, only remembers its latest requests, its latest destination, and how many
 * replies it owes. */

enum { MULTICAST_DNS_PORT = 5353 };

struct datagram {
    u64 sk, is_out, length;
    u64 local_port;
    /* The peer's port, and above it the last 4 bytes of its address. It is 0 if the call does not tell. */
    u64 peer;
};

typedef int datagram_function(struct work *);

static __always_inline u64 peer_at(u64 port_in_network_order, u64 address)
{
    return __builtin_bswap16(port_in_network_order) | (u64)(u32)address << 16;
}

/* The entry at a place, which is made if need be. It is NULL if there is no room. */
static __always_inline struct connection *entry_at(struct work *W, void *blank)
{
    return map_lookup(MAP(CONNECTIONS_MAP), &W->call.place) ?: new_connection(W, 0, blank);
}

/* Count a server's datagram. It gives false for a reply that is not owed, since its request has passed unseen.
 * The kernel runs no hook at the return of a call that was waiting when that function's hooks last changed. */
static __always_inline int count_owed_replies(struct connection *home, int is_request)
{
    u64 *owed = &home->streams[ASKS].count;

    if (!is_request && (s64)FETCH_AND_ADD(*owed, -1) > 0)
        return 1;
    ATOMIC_ADD(*owed, 1);
    return is_request;
}

/* `classify` tells from the window whether the datagram is a request (ASKS), a response (ANSWERS) or neither (-1). */
static __always_inline void follow_datagram(struct run *run, struct datagram *call, datagram_function *classify,
                                            u64 first_state, void *blank)
{
    struct work *W = run->W;

    W->left = call->length;
    W->next = 0;
    int direction = refill(run, FIRST_LOOK) ? classify(W) : -1;

    /* Nobody need answer a question to all. */
    if (direction < 0 || (call->local_port == MULTICAST_DNS_PORT && (u16)call->peer == MULTICAST_DNS_PORT))
        return;
    W->is_asking = direction == ASKS;
    W->other.ends = (struct ends){ call->sk, call->is_out == W->is_asking, call->local_port, (u16)call->peer };
    set_ends(W, &W->other.ends);
    struct connection *home = W->is_asking ? entry_at(W, blank) : map_lookup(MAP(CONNECTIONS_MAP), &W->call.place);

    if (!home) {
        /* A server may have been waiting for this request since before the hooks came. */
        W->gap = W->is_asking ? GAP_UNTRACKED : call->is_out ? GAP_LATE : NO_GAP;
        return;
    }
    if (W->other.ends.side == SERVER && !count_owed_replies(home, W->is_asking))
        W->gap = GAP_LATE;
    if (call->is_out)
        home->id = call->peer;
    u64 id = call->local_port, peer = call->peer ?: home->id;

    W->call.place = (struct place){ PLAIN(W) };
    struct connection *C = entry_at(W, blank);

    if (!C) {
        W->gap = GAP_UNTRACKED;
        return;
    }
    MIX(id, call->sk);
    MIX(id, peer);
    C->id = id;
    C->is_confirmed = 1;
    C->begun = C->ended = 0;
    if (!W->is_asking)
        COPY(C->notes, home->notes, sizeof(C->notes));
    run->C = C;
    run->S = &C->streams[ASKS];
    run->S->state = first_state;
    run->S->skip = run->S->mark = 0;
    run->S->count = call->length;
    run->S->since = W->values[REQUEST_TIME] = now();
    W->values[REQUEST_OWNER] = W->values[REQUEST_ENTERED] = 0;
    REPEAT(STEP, MOST_STEPS, run);
    if (C->begun)
        remember_key(home, C->notes[0]);
    else if (W->is_asking && home->begun)
        W->loss = OUT_OF_SYNC;
}

#define FOLLOW_DATAGRAM(socket, say_where, ...) do { \
    struct datagram call = { PLAIN(socket), .local_port = KNOWN_FIELD(u16, socket, AT_SK_PORT), __VA_ARGS__ }; \
    BEGIN_WORK(); \
    W->call.place = (struct place){ call.sk }; \
    say_where; \
    follow_datagram(&run, &call, PROTOCOL(classify), PROTOCOL(IN_DATAGRAM), A->blank); \
    FINISH_WORK(); \
} while (0)

/* A datagram that has all its headers but the link's. Its start is in the kernel's memory, unless it is large.
 * The destination's address ends so many bytes into the header of IP. */
#define UDP_SEND(skb, end_of_address) do { \
    u64 sk = KNOWN_FIELD(u64, skb, AT_SKB_SK); \
    if (!sk || KNOWN_FIELD(u16, sk, AT_SK_PROTOCOL) != PROTOCOL_UDP) \
        return 0; \
    u64 head_ = PLAIN(KNOWN_FIELD(u64, skb, AT_SKB_HEAD)); \
    u64 start_ = KNOWN_FIELD(u16, skb, AT_SKB_TRANSPORT), tail_ = KNOWN_FIELD(u32, skb, AT_SKB_TAIL); \
    struct { u16 source, destination, length, checksum; u64 first; } udp_; \
    if (tail_ < start_ + sizeof(udp_) || read_kernel(&udp_, sizeof(udp_), head_ + start_) \
        || !PROTOCOL(may_be_header)(udp_.first)) \
        return 0; \
    read_kernel(&word, 4, head_ + KNOWN_FIELD(u16, skb, AT_SKB_NETWORK) + (end_of_address) - 4); \
    start_ += UDP_HEADER_SIZE; \
    FOLLOW_DATAGRAM(sk, (IN_MEMORY(head_ + start_), W->segment_size = tail_ - start_), \
                    .is_out = 1, .length = __builtin_bswap16(udp_.length) - UDP_HEADER_SIZE, \
                    .peer = peer_at(udp_.destination, word)); \
} while (0)
#define UDP4_SEND(skb) UDP_SEND(skb, IPV4_HEADER_SIZE)
#define UDP6_SEND(skb) UDP_SEND(skb, IPV6_HEADER_SIZE)

/* The sender is in the caller's sockaddr, if that has asked for it. */
#define UDP_RECEIVE(sk, message, size, flags, result) do { \
    if (!LENGTH_OF(result) || (flags) & (PEEKS | FROM_ERROR_QUEUE)) \
        return 0; \
    /* Most other datagrams can be told without a scratch block. */ \
    if (KNOWN_FIELD(u8, message, AT_MESSAGE_ITER + AT_ITER_KIND) == ITER_IN_ONE_PIECE && (size) >= sizeof(word) \
        && !read_user(&word, sizeof(word), PLAIN(KNOWN_FIELD(u64, message, AT_MESSAGE_ITER + AT_ITER_MEMORY))) \
        && !PROTOCOL(may_be_header)(word)) \
        return 0; \
    u64 name_ = PLAIN(KNOWN_FIELD(u64, message, AT_MESSAGE_NAME)); \
    FOLLOW_DATAGRAM(sk, IN_MESSAGE(message, size); call.peer = sender(W, name_), .length = (u32)(result)); \
} while (0)

static __always_inline u64 sender(struct work *W, u64 name)
{
    struct { u16 family, port; u32 ipv4, ipv6[4]; } *address = (void *)W->window;

    if (!name || read_kernel(address, sizeof(*address), name))
        return 0;
    return peer_at(address->port, address->family == FAMILY_IPV4 ? address->ipv4 : address->ipv6[3]);
}
