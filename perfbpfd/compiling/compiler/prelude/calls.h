/* Starts that wait for their ends. A start saves F->call under the key F->match, and its end takes it back.
 * Whoever removes a start books it, so an end and the sweeper never both do. */

/* Copy a saved start into the frame, but for its thread, which only the daemon reads. */
#define RESTORE_CALL(saved) do { \
    F->call.since = ONCE((saved)->since); \
    COPY(&F->call.thread + 1, &(saved)->thread + 1, sizeof(F->call) - offsetof(struct call, thread) - 8); \
} while (0)

/* Leave unless the latency can be recorded. A negative one is above any timeout, so one test finds both.
 * A start without a time is one that the sweeper had begun to close. */
#define CHECK_LATENCY(latency) do { \
    if (UNLIKELY((latency) > ONCE(A->timeout) || !F->call.since)) { \
        if (FAILED(latency) || !F->call.since) \
            LEAVE(negative); \
        LEAVE(expired); \
    } \
} while (0)

/* Strings in the key of `until`. */

/* Add a word to a hash. Each bit of the result depends on each bit of both. The factors are those of SplitMix64. */
#define MIX(hash, number) do { \
    (hash) ^= (number); \
    (hash) = ((hash) ^ (hash) >> 30) * 0xbf58476d1ce4e5b9ULL; \
    (hash) = ((hash) ^ (hash) >> 27) * 0x94d049bb133111ebULL; \
    (hash) ^= (hash) >> 31; \
    FINISH(hash); \
} while (0)

/* Read a string into a key, and give the status. One that does not fit is read and hashed piece by piece. The key is
 * then its last piece, with the hash in the first word and the mark of a cut, which no short string has. */
#define PEEK_KEY(to, bytes, address) ({ \
    ZERO(to, bytes); \
    u64 status_ = PEEK_MARKED_STRING(to, bytes, address); \
    if (UNLIKELY(CUT_MARK(to, bytes))) { \
        u64 hash_ = 0, length_ = 0; \
        _Pragma("nounroll") for (u64 done_ = 0;;) { \
            OPAQUE(done_); \
            EACH_WORD(w_, bytes) \
                MIX(hash_, ONCE((to)[w_])); \
            length_ = done_ + status_ - 1; \
            done_ += (bytes) - 1; \
            if (status_ != (bytes) || done_ > LONGEST_KEY) \
                break; \
            ZERO(to, bytes); \
            status_ = PEEK_STRING(to, bytes, (address) + done_); \
        } \
        (to)[0] = hash_; \
        CUT_MARK(to, bytes) = CUT; \
        if (!FAILED(status_) && length_ > LONGEST_KEY) \
            status_ = LONG_KEY; \
    } \
    SETTLE(status_); \
})

/* The top four bits of a status say which failure it is. */
#define LOSE_IF_LONG_OR_FAILED(status) do { \
    if (UNLIKELY((u64)(status) >> 60 == LONG_KEY >> 60)) \
        LEAVE(long_key); \
    LOSE_IF_FAILED(status); \
} while (0)

/* Starts in the map. With `until`, all of them are there. */

/* If an earlier start has the same key, one of the two goes to the book `again`: the earlier if this `replaces` it. */
#define SAVE_IN_MAP(again, replaces) do { \
    long status_ = (int)map_update(MAP(PENDING_MAP), &F->match, &F->call, IF_NEW); \
    if (status_ == ALREADY_THERE) { \
        if (!(replaces) || !map_update(MAP(PENDING_MAP), &F->match, &F->call, IF_THERE)) \
            LEAVE(again); \
        status_ = map_update(MAP(PENDING_MAP), &F->match, &F->call, IF_NEW); \
    } \
    if (status_) \
        LEAVE(pending_full); \
} while (0)

#define TAKE_FROM_MAP() ({ \
    struct call *call_ = map_lookup(MAP(PENDING_MAP), &F->match); \
    if (call_) \
        RESTORE_CALL(call_); \
    call_ && !map_delete(MAP(PENDING_MAP), &F->match); \
})

/* Starts in cells. A call from entry to return takes the cell that its id points to, which is cheaper than the map.
 * Only if that cell is in use does it spill to the map. */

#define CALL_ID (F->match.part_0)
#define CELL (&A->cells[INDEX_OF_HASH(CALL_ID, A->cells)])

/* Free a cell. It gives false if somebody else was first. */
#define FREE_CELL(cell, owner) (ONCE((cell)->call.since) = 0, SWAP_IF((cell)->id, owner, 0) == (owner))

/* At an entry: an earlier start with the same id proves that its return was missed. */
#define FORGET_CALL() do { \
    struct cell *cell_ = CELL; \
    if (UNLIKELY(ONCE(cell_->id) == CALL_ID) && FREE_CELL(cell_, CALL_ID)) \
        BOOK(missed_return); \
    if (UNLIKELY(ONCE(A->spilled)) && !map_delete(MAP(PENDING_MAP), &F->match)) { \
        ATOMIC_ADD(A->spilled, -1); \
        BOOK(missed_return); \
    } \
} while (0)

#define SAVE_CALL() do { \
    struct cell *cell_ = CELL; \
    if (LIKELY(!SWAP_IF(cell_->id, 0, CALL_ID))) { \
        COPY(&cell_->call, &F->call, sizeof(F->call)); \
    } else { \
        SAVE_IN_MAP(missed_return, true); \
        ATOMIC_ADD(A->spilled, 1); \
    } \
} while (0)

#define TAKE_CALL() ({ \
    struct cell *cell_ = CELL; \
    int taken_ = 0; \
    if (LIKELY(ONCE(cell_->id) == CALL_ID)) { \
        RESTORE_CALL(&cell_->call); \
        taken_ = FREE_CELL(cell_, CALL_ID); \
    } else if (ONCE(A->spilled) && TAKE_FROM_MAP()) { \
        ATOMIC_ADD(A->spilled, -1); \
        taken_ = 1; \
    } \
    taken_; \
})

/* The sweeper. The daemon writes a sweep request, for one start that it has given up on, and runs the program.
 * That closes the start if it is still the same one. Both macros give whether it did. */

#define SWEEP_MAP() ({ \
    struct call *call_ = map_lookup(MAP(PENDING_MAP), &A->sweep_key); \
    call_ && call_->since == A->sweep_since && !map_delete(MAP(PENDING_MAP), &A->sweep_key); \
})

#define SWEEP_CALL() ({ \
    u64 number_ = ONCE(A->sweep_cell); \
    int swept_ = 0; \
    if (number_ < COUNT(A->cells)) { \
        struct cell *cell_ = AT(A->cells, number_); \
        swept_ = cell_->call.since == A->sweep_since && FREE_CELL(cell_, A->sweep_key.part_0); \
    } else if (SWEEP_MAP()) { \
        ATOMIC_ADD(A->spilled, -1); \
        swept_ = 1; \
    } \
    swept_; \
})

/* The program's argument picks the book. */
#define BOOK_SWEPT() ATOMIC_ADD(*AT(A->swept, *(u64 *)ctx), 1)
