/* Following connections: telling which speak the probe's protocol, taking those up, and giving them up again. */

/* A connection is looked at in its first call after each turn, and again if that has too few bytes to tell anything.
 * After so many turns it is left alone. */
enum { LOOKS_PER_TURN = 3, ENOUGH_TO_TELL = 3, MOST_TURNS = 16, FIRST_LOOK = CARRY };
/* A handshake of TLS has fewer turns than this. */
enum { TURNS_OF_HANDSHAKE = 8 };

/* What a probe's routines know when they are compiled. */
struct following {
    int (*look)(struct work *);
    int is_in_order, follows_tls;
    /* As many zeros as an entry of CONNECTIONS has bytes. */
    void *blank;
};

/* A call of libssl's that is under way, in the map TLS_CALLS under its thread. */
struct tls_call {
    u64 ssl, buffer, count_address, since;
};
_Static_assert(sizeof(struct tls_call) == TLS_CALL_SIZE, "the map is made for another size");

static __always_inline struct stream *stream_of(struct connection *C, u64 is_out)
{
    u64 direction = is_out ^ C->ends.side;

    OPAQUE(direction);
    struct stream *S = &C->streams[direction & 1];

    OPAQUE(S);
    return S;
}

static __always_inline int is_followed(struct connection *C, struct passage *call)
{
    return C && C->identity == call->identity && !C->is_dormant;
}

/* Whether a call on a connection that is followed has bytes that its parser has not had. */
static __always_inline int has_new_bytes(struct connection *C, struct passage *call)
{
    struct stream *S = stream_of(C, call->is_out);

    if (!call->is_numbered) {
        /* If the last exit has been skipped, the next bytes are made to follow some that have passed unseen. */
        if (call->is_entry && S->is_in_call)
            S->passed = S->next + 1;
        call->position = S->passed;
        S->is_in_call = call->is_entry;
        if (!call->is_entry)
            S->passed += call->length;
    }
    /* A request begins when it is offered. A response has not ended before it has been taken. */
    if (!call->length || (call->is_entry && C->ends.side == SERVER))
        return 0;
    return !S->has_next || (s32)(call->position + call->length - S->next) > 0;
}

/* A word of the arena's `hints` spares a socket's calls the maps. It may say that the connection is foreign, or that
 * the entry of the send that is under way has left nothing for the exit. */
static __always_inline u64 hint_of_foreign(struct passage *call)
{
    return call->place.address ^ call->identity << 1;
}

static __always_inline u64 hint_of_done(struct passage *call)
{
    return hint_of_foreign(call) ^ 1;
}

/* Whether a call on any other connection is to be looked at. */
static __always_inline int deserves_look(struct passage *call, u64 *hint, u64 *key)
{
    if (!call->length)
        return 0;
    *key = call->place.address;
    struct other *other = map_lookup(MAP(OTHERS_MAP), key);

    if (!other || other->identity != call->identity)
        return 1;
    if (other->verdict == FOREIGN) {
        *hint = hint_of_foreign(call);
        return 0;
    }
    if (other->was_out != call->is_out) {
        other->was_out = call->is_out;
        other->looks_left = LOOKS_PER_TURN;
        if (++other->turns > MOST_TURNS && other->verdict != ENCRYPTED)
            other->verdict = FOREIGN;
    }
    return other->looks_left || other->verdict == ENCRYPTED;
}

static __always_inline void set_ends(struct work *W, struct ends *ends)
{
    W->values[REQUEST_SK] = ends->sk;
    W->values[REQUEST_SIDE] = ends->side;
    W->values[REQUEST_PORT] = port_of_server(ends);
}

/* Make ready for a call. It has no bytes yet. */
static __always_inline void begin_work(struct work *W)
{
    W->at = W->end = CARRY;
    W->action = W->failure = W->verdict = W->is_done = W->loss = W->gap = 0;
}

/* Book what has been noted of the connection as a whole. */
static __always_inline void finish_work(struct run *run)
{
    if (UNLIKELY(run->W->loss | run->W->gap))
        RUN(NOTE, run);
}

/* Put into `other` what is known of the call's connection. */
static __always_inline void recall(struct run *run)
{
    struct work *W = run->W;
    struct passage *call = &W->call;
    struct other *known = map_lookup(MAP(OTHERS_MAP), &W->call.place);

    if (known && known->identity == call->identity) {
        COPY(&W->other, known, sizeof(W->other));
        return;
    }
    ZERO(&W->other, sizeof(W->other));
    W->other.identity = call->identity;
    W->other.was_out = call->is_out;
    W->other.looks_left = LOOKS_PER_TURN;
    W->other.ends.sk = call->sk;
    RUN(DESCRIBE, run);
    if (W->is_the_kernels)
        W->other.verdict = FOREIGN;
    /* A client's send whose entry has not been seen began before the probe came, so its turn does not count. */
    if (call->is_out && !call->is_entry && W->other.ends.side == CLIENT && W->has_received)
        W->other.was_out = W->other.looks_left = 0;
}

/* Keep `other` for the next call. An entry is changed in place, since another thread may be using it. */
static __always_inline void remember(struct work *W)
{
    struct other *known = map_lookup(MAP(OTHERS_MAP), &W->call.place);

    if (known)
        COPY(known, &W->other, sizeof(W->other));
    else
        map_update(MAP(OTHERS_MAP), &W->call.place, &W->other, IF_NEW);
}

/* Count the connection as one that may hide requests, unless it has been already. */
static __always_inline void count_gap(struct work *W, enum gap gap)
{
    if (!W->other.has_gap)
        W->gap = gap;
    W->other.has_gap = 1;
}

/* The socket in `other` is used by an object of libssl's. Give that the socket's ends, and leave the socket alone. */
static __always_inline void hand_to_libssl(struct work *W, u64 ssl)
{
    u64 identity = W->other.identity;
    struct place *tls = (void *)W->key;

    *tls = place_in_libssl(ssl, pid_and_tid() >> 32);
    W->other.identity = identity >> 32 << 32 | tls->pid;
    W->other.verdict = UNDECIDED;
    W->other.turns = 0;
    W->other.was_out = W->other.ends.side;
    W->other.looks_left = LOOKS_PER_TURN;
    map_update(MAP(OTHERS_MAP), tls, &W->other, 0);
    W->other.identity = identity;
    W->other.verdict = FOREIGN;
    W->other.tls = *tls;
}

/* An encrypted connection is a gap, unless one of its calls is made inside one of libssl's that is hooked. */
static __always_inline void settle_encrypted(struct work *W, struct following how)
{
    int may_be_seen = how.follows_tls && !W->call.place.pid;

    W->key[0] = pid_and_tid();
    struct tls_call *call = may_be_seen ? map_lookup(MAP(TLS_CALLS_MAP), W->key) : 0;

    if (call) {
        hand_to_libssl(W, call->ssl);
    } else if (!may_be_seen || W->other.turns > TURNS_OF_HANDSHAKE) {
        count_gap(W, GAP_TLS);
        W->other.verdict = FOREIGN;
    }
}

/* Look at the first bytes of a call. It gives whether they begin a request, from which on all is to be followed. */
static __always_inline int examine(struct run *run, struct following how)
{
    struct work *W = run->W;
    struct passage *call = &W->call;
    struct other *other = &W->other;

    W->is_asking = other->ends.side == EITHER || other->ends.side == call->is_out;
    /* Bytes that go only one way hide no request. */
    if (other->has_unread[!call->is_out])
        count_gap(W, GAP_UNPARSED);
    if (!refill(run, FIRST_LOOK)) {
        /* By the call's exit, the kernel has brought its pages into memory. */
        if (!call->is_entry) {
            other->has_unread[!!call->is_out] = W->is_asking;
            other->looks_left = 0;
        }
        return 0;
    }
    u64 seen = how.look(W);

    other->looks_left = available(W) < ENOUGH_TO_TELL && other->looks_left ? other->looks_left - 1 : 0;
    if (seen == ENCRYPTED) {
        other->verdict = ENCRYPTED;
    } else if (seen == IS_HTTP2) {
        count_gap(W, GAP_HTTP2);
        other->verdict = FOREIGN;
    } else if (other->verdict == TUNNEL) {
        other->verdict = FOREIGN;
    } else if (seen == BEGINS_RESPONSE && other->turns) {
        /* Its request has not been recognised. The next may be, however many turns that takes. */
        count_gap(W, GAP_UNPARSED);
        other->turns = 1;
    } else if (seen == BEGINS_REQUEST && W->is_asking) {
        /* libssl may have been given its socket before that was connected. */
        if (call->is_entry || W->call.place.pid)
            RUN(DESCRIBE, run);
        return 1;
    }
    return 0;
}

/* A connection's entry with nothing in it, or NULL if there is no room for one. */
static __always_inline struct connection *new_connection(struct work *W, struct connection *dormant, void *blank)
{
    if (dormant) {
        read_kernel(&dormant->is_confirmed, sizeof(*dormant) - offsetof(struct connection, is_confirmed), (u64)blank);
        return dormant;
    }
    map_update(MAP(CONNECTIONS_MAP), &W->call.place, blank, IF_NEW);
    return map_lookup(MAP(CONNECTIONS_MAP), &W->call.place);
}

/* The routine TAKE_UP: begin to follow a connection if this call begins a request.
 * Before, the run has the connection's entry if there is one. Afterwards it has one only if that is to be followed. */
static __always_inline void take_up(struct run *run, struct following how)
{
    struct work *W = run->W;
    struct passage *call = &W->call;
    struct connection *C = run->C;

    if (C && C->identity != call->identity) {
        flush(run, UNANSWERED);
        C->is_dormant = 1;
    }
    W->next = call->position;
    recall(run);
    int is_open = W->other.verdict == UNDECIDED || W->other.verdict == TUNNEL;
    int has_begun = is_open && W->other.looks_left && examine(run, how);

    if (W->other.verdict == ENCRYPTED)
        settle_encrypted(W, how);
    run->C = C = has_begun ? new_connection(W, C, how.blank) : 0;
    if (!C) {
        if (has_begun)
            count_gap(W, GAP_UNTRACKED);
        set_ends(W, &W->other.ends);
        remember(W);
        return;
    }
    u64 id = now();

    MIX(id, call->place.address);
    C->id = id;
    C->ends = W->other.ends;
    if (C->ends.side == EITHER)
        C->ends.side = call->is_out;
    C->streams[ASKS].has_next = 1;
    C->streams[ANSWERS].has_next = !call->is_numbered;
    C->streams[ASKS].is_in_call = call->is_entry;
    C->streams[ASKS].passed = call->is_entry ? 0 : call->length;
    C->is_amid_others = how.is_in_order && call->is_entry && !W->is_quiet;
    C->identity = call->identity;
    C->is_dormant = 0;
}

/* Go on where the stream's last call has ended. The call may repeat bytes, or some may have passed unseen. */
static __always_inline void resume(struct work *W, struct stream *S, struct passage *call)
{
    if (!S->has_next) {
        S->next = call->position;
        S->has_next = 1;
    }
    s64 repeated = (s32)(S->next - call->position);

    W->next = S->next;
    if (UNLIKELY(repeated < 0)) {
        /* Inside a body that does no harm. But it would not be known when a response that ends in them has ended. */
        if (!call->is_numbered || -repeated + !W->is_asking > S->skip)
            W->failure = OUT_OF_SYNC;
        S->skip += repeated;
        W->next -= repeated;
    } else {
        W->offset += repeated;
        W->left -= repeated;
    }
    if (UNLIKELY(S->carried)) {
        COPY(W->window, S->carry, CARRY);
        W->at = CARRY - S->carried;
    }
}

/* Book a stream that cannot be followed. A request that cannot be read leaves those before it their answers. */
static __always_inline void lose_stream(struct run *run)
{
    struct work *W = run->W;
    struct connection *C = run->C;

    if (C->is_confirmed && !C->streams[ASKS].is_lost) {
        W->gap = GAP_UNPARSED;
        if (W->is_asking || !queue_length(C))
            W->loss = W->failure;
    }
    C->streams[ASKS].is_lost = 1;
    if (!W->is_asking)
        flush(run, W->failure);
}

/* Stop following a connection, for good or until a call begins a request again. */
static __always_inline void set_aside(struct run *run)
{
    struct work *W = run->W;

    flush(run, UNANSWERED);
    run->C->is_dormant = 1;
    recall(run);
    W->other.was_out = W->call.is_out;
    if (W->verdict == IS_HTTP2 || (run->C->is_confirmed && run->C->is_amid_others))
        count_gap(W, W->verdict == IS_HTTP2 ? GAP_HTTP2 : GAP_UNPARSED);
    W->other.verdict = W->verdict == IS_HTTP2 ? FOREIGN : W->verdict == LOOK_AGAIN ? UNDECIDED : W->verdict;
    /* What has been passed over may yet be answered, so the next look comes after an answer. */
    W->other.looks_left = 0;
    if (run->C->is_confirmed) {
        W->other.turns = 0;
        W->other.has_gap |= run->C->streams[ASKS].is_lost;
    }
    remember(W);
}

/* The routine CONCLUDE: deal with a call after which the connection cannot simply go on. */
static __always_inline void conclude(struct run *run, struct following how)
{
    struct work *W = run->W;
    struct connection *C = run->C;

    /* What an entry has not been able to read is left for the exit. */
    if (W->call.is_entry && W->failure == UNREADABLE)
        W->failure = NO_LOSS;
    else if (!W->is_done && !W->failure && !run->S->is_lost)
        W->failure = OUT_OF_SYNC;
    if (W->failure)
        lose_stream(run);
    if (W->verdict || (C->streams[ASKS].is_lost && !(how.is_in_order && queue_length(C))))
        set_aside(run);
}

/* Read the bytes that the work has been told of. The run has the connection's entry, if there is one. */
static __always_inline void follow(struct run *run, struct passage *call, int is_followed)
{
    struct work *W = run->W;
    struct connection *C = run->C;

    W->left = call->length;
    if (LIKELY(is_followed && C)) {
        W->is_asking = call->is_out == C->ends.side;
        resume(W, stream_of(C, call->is_out), call);
    } else {
        RUN(TAKE_UP, run);
        if (!(C = run->C))
            return;
    }
    struct stream *S = run->S = stream_of(C, call->is_out);

    set_ends(W, &C->ends);
    if (LIKELY(!(S->is_lost | W->failure)))
        REPEAT(STEP, MOST_STEPS, run);
    S->next = W->next;
    S->latest = W->values[REQUEST_TIME];
    if (UNLIKELY(S->carried = available(W)))
        COPY(S->carry, in_window(W, W->end - CARRY), CARRY);
    if (UNLIKELY(W->failure | W->verdict | C->streams[ASKS].is_lost | (W->is_done ^ 1)))
        RUN(CONCLUDE, run);
}

typedef void close_function(struct parser, int has_seen_all);

/* The connection at `W->call.place` has been closed. `has_seen_all` tells that its other end had closed first. */
static __always_inline void close_connection(struct run *run, close_function *close, int has_seen_all, int keeps)
{
    struct work *W = run->W;
    struct connection *C = map_lookup(MAP(CONNECTIONS_MAP), &W->call.place);

    if (!C)
        return;
    struct parser p = { run, W, C, &C->streams[ANSWERS], keeps };

    run->C = C;
    W->next = p.S->next;
    W->values[REQUEST_TIME] = p.S->latest;
    if (!C->is_dormant && !p.S->is_lost && queue_length(C))
        close(p, has_seen_all || C->ends.side == SERVER);
    if (ONCE(W->action) == END_REQUEST)
        RUN(END, run);
    flush(run, UNANSWERED);
    map_delete(MAP(CONNECTIONS_MAP), &W->call.place);
}

/* Forget what OTHERS has of the connection at `W->call.place`. If libssl has used it, that is the place afterwards. */
static __always_inline void close_other(struct work *W)
{
    struct other *other = map_lookup(MAP(OTHERS_MAP), &W->call.place);

    if (!other)
        return;
    COPY(&W->other, other, sizeof(W->other));
    map_delete(MAP(OTHERS_MAP), &W->call.place);
    if (W->other.verdict == ENCRYPTED) {
        set_ends(W, &W->other.ends);
        count_gap(W, GAP_TLS);
    }
    /* libssl may have freed its object, and have put that of another socket at the same address. */
    other = W->other.tls.pid ? map_lookup(MAP(OTHERS_MAP), &W->other.tls) : 0;
    if (other && other->ends.sk == W->call.place.address) {
        /* PostgreSQL's connections begin in plain text. */
        map_delete(MAP(CONNECTIONS_MAP), &W->call.place);
        map_delete(MAP(OTHERS_MAP), &W->other.tls);
        W->call.place = W->other.tls;
    }
}
