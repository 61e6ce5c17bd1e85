/* Bringing the bytes of one call to a parser, a window at a time. */

/* A call may have 1,024 segments. A parser gets so many steps for one call, which take about 10 ms. */
enum { MOST_SEGMENTS = 1025, MOST_STEPS = 1 << 18, IOVEC_SIZE = 16 };

/* The routine SEEK: go one segment forwards or back, towards the one that has the byte at `offset`. */
static __always_inline int seek(struct work *W)
{
    int goes_back = FAILED(W->offset);

    if (!goes_back)
        W->offset -= W->segment_size;
    W->vector += goes_back ? -IOVEC_SIZE : IOVEC_SIZE;
    if (read_kernel(&W->segment, IOVEC_SIZE, W->vector))
        return 1;
    if (goes_back)
        W->offset += W->segment_size;
    return W->offset < W->segment_size;
}

/* Keep what the parser has left, and add the call's next bytes. It gives false if those cannot be read. */
static __always_inline int refill(struct run *run, u64 most)
{
    struct work *W = run->W;
    u64 kept = available(W);

    if (kept)
        COPY(W->window, in_window(W, W->end - CARRY), CARRY);
    W->at = CARRY - kept;
    W->end = CARRY;
    if (!W->is_readable)
        return 0;
    if (W->offset >= W->segment_size && W->vector)
        REPEAT(SEEK, MOST_SEGMENTS, run);
    if (W->offset >= W->segment_size)
        return 0;
    u64 size = lesser(W->left, W->segment_size - W->offset), address = W->segment + W->offset;

    AT_MOST(size, CHUNK);
    size = lesser(size, most);
    W->value = size;
    AT_MOST(size, CHUNK);
    if (PEEK(W->window + CARRY, size, address))
        return 0;
    size = ONCE(W->value);
    W->end = CARRY + size;
    W->next += size;
    W->offset += size;
    W->left -= size;
    return 1;
}

/* Pass over as many of the stream's `skip` as the call has. The window is empty. */
static __always_inline void skip_in_call(struct work *W, struct stream *S)
{
    u64 count = lesser(S->skip, W->left);

    S->skip -= count;
    W->next += count;
    W->offset += count;
    W->left -= count;
}

typedef int read_function(struct parser);

/* The routine PARSE: let a parser take one step. It gives whether the call has been read. */
static __always_inline int parse(struct run *run, read_function *read, int keeps)
{
    struct work *W = run->W;
    struct parser p = { run, W, run->C, run->S, keeps };

    if (p.S->skip) {
        skip_in_call(W, p.S);
        if (p.S->skip)
            return 1;
    }
    if (!available(W) && W->left && W->is_readable && !refill(run, CHUNK))
        W->is_readable = 0;
    W->value = read(p);
    /* From here on, the verifier knows nothing of the way that the parser has taken. */
    FINISH(W);
    if (LIKELY(W->value == GO_ON))
        return W->verdict || (!available(W) && !W->left && run->S->state == BETWEEN_MESSAGES);
    if (W->value == MALFORMED) {
        W->failure = W->failure ?: OUT_OF_SYNC;
        return 1;
    }
    if (W->left && refill(run, CHUNK))
        return 0;
    if (W->left)
        W->failure = UNREADABLE;
    return 1;
}

/* The routine STEP: take a step, and do what it asks for. All routines under way share 512 bytes of stack, of which
 * START needs half if it takes a user stack. So the parser has returned by then. */
static __always_inline int step(struct run *run)
{
    struct work *W = run->W;

    W->is_done = RUN(PARSE, run);
    u64 action = ONCE(W->action);

    if (action) {
        W->action = NO_ACTION;
        if (action == BEGIN_REQUEST)
            RUN(START, run);
        else if (action == END_REQUEST)
            RUN(END, run);
        else
            RUN(DROP, run);
    }
    return ONCE(W->is_done);
}

/* The routine FLUSH: drop the first request in the queue. It gives whether there was none. */
static __always_inline int flush_one(struct run *run, int is_in_order)
{
    struct connection *C = run->C;

    if ((s64)queue_length(C) <= 0)
        return 1;
    if (is_in_order) {
        dequeue(run->W, C);
    } else {
        C->ended += queue_length(C) > NOTES_AT_HAND ? queue_length(C) - NOTES_AT_HAND : 0;
        run->W->values[REQUEST_KEY] = *note_at_hand(C, C->ended++);
    }
    RUN(DROP, run);
    return 0;
}

/* Lose every request that waits on the connection. */
static __always_inline void flush(struct run *run, enum loss loss)
{
    run->W->drop = loss;
    if (queue_length(run->C))
        REPEAT(FLUSH, 1 << 23, run);
}

/* Where answers come in any order, the notes are the keys of the latest requests, so that a close can lose those. */
static __always_inline void remember_key(struct connection *C, u64 key)
{
    *note_at_hand(C, FETCH_AND_ADD(C->begun, 1)) = key;
}

/* The routines' ways into the books. */

#define BOOK_LOSS(loss) do { \
    u64 loss_ = (loss); \
    if (loss_ == UNANSWERED) BOOK(unanswered); \
    else if (loss_ == QUEUE_FULL) BOOK(queue_full); \
    else if (loss_ == OUT_OF_SYNC) BOOK(out_of_sync); \
    else if (loss_ == UNREADABLE) BOOK(unreadable); \
    else BOOK(filtered); \
} while (0)

#define BOOK_GAP(gap) do { \
    u64 gap_ = (gap); \
    if (gap_ == GAP_TLS) BOOK(hidden_by_tls); \
    else if (gap_ == GAP_HTTP2) BOOK(hidden_by_http2); \
    else if (gap_ == GAP_UNPARSED) BOOK(unparsed); \
    else if (gap_ == GAP_UNTRACKED) BOOK(untracked); \
    else if (gap_ == GAP_LATE) BOOK(hooked_late); \
} while (0)
