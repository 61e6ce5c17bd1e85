/* Starts that wait for their ends. A start saves F->call under the key F->match, and its end takes it back.
 * Whoever removes a start books it, so an end and the sweeper never both do. */

/* Copy a saved start into the frame, but for its thread, which only the daemon reads. */
#define RESTORE_CALL(saved) do { \
    F->call.since = ONCE((saved)->since); \
    COPY(&F->call.thread + 1, &(saved)->thread + 1, sizeof(F->call) - offsetof(struct call, thread) - 8); \
} while (0)

/* Leave unless the latency can be recorded. A negative one is above any timeout, so one test finds both. */
#define CHECK_LATENCY(latency) do { \
    if (UNLIKELY((latency) > ONCE(A->timeout))) { \
        if (FAILED(latency)) \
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

/* Starts in the map. A probe without cells has all of them there. */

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

/* Starts in cells. A start whose key is one word takes the cell that this points to, which is cheaper than the map.
 * Only if that cell is in use does it spill to the map, and the cell counts how many of its own are there.
 *
 * A cell's id is 0 while it is free, and otherwise the key with a salt, since small keys are common.
 * Whoever works on a cell first swaps its id for CELL_IN_WORK. */

#define CELL_ID(key) ((key) ^ CELL_SALT)
#define CALL_ID (F->match.part_0)
#define CELL_OF(key) (&A->cells[INDEX_OF_HASH(key, A->cells)])

#define HOLD_CELL(cell, its_id) (ONCE((cell)->id) == (its_id) && SWAP_IF((cell)->id, its_id, CELL_IN_WORK) == (its_id))
/* A machine that keeps its loads in order does so with its stores too. */
#define RELEASE_CELL(cell, its_id) do { \
    if (REORDERS_LOADS) \
        SWAP_IF((cell)->id, CELL_IN_WORK, its_id); \
    else \
        ONCE((cell)->id) = (its_id); \
} while (0)

#define COUNT_SPILLED(cell, n) (ATOMIC_ADD((cell)->spilled, n), ATOMIC_ADD(A->spilled, n))

/* Remove an earlier start with the same key, if there is one, and count it in a book. */
#define FORGET_CALL(book) do { \
    struct cell *cell_ = CELL_OF(CALL_ID); \
    u64 id_ = CELL_ID(CALL_ID); \
    if (UNLIKELY(HOLD_CELL(cell_, id_))) { \
        RELEASE_CELL(cell_, 0); \
        BOOK(book); \
    } \
    if (UNLIKELY(ONCE(cell_->spilled)) && !map_delete(MAP(PENDING_MAP), &F->match)) { \
        COUNT_SPILLED(cell_, -1); \
        BOOK(book); \
    } \
} while (0)

/* A spill is counted first, so that no end misses it. Another CPU may just have saved a start with the same key.
 * Then this one goes to the book `again`. */
#define SAVE_CALL(again) do { \
    struct cell *cell_ = CELL_OF(CALL_ID); \
    if (LIKELY(!SWAP_IF(cell_->id, 0, CELL_IN_WORK))) { \
        COPY(&cell_->call, &F->call, sizeof(F->call)); \
        RELEASE_CELL(cell_, CELL_ID(CALL_ID)); \
    } else { \
        COUNT_SPILLED(cell_, 1); \
        long status_ = (int)map_update(MAP(PENDING_MAP), &F->match, &F->call, IF_NEW); \
        if (status_) { \
            COUNT_SPILLED(cell_, -1); \
            if (status_ == ALREADY_THERE) \
                LEAVE(again); \
            LEAVE(pending_full); \
        } \
    } \
} while (0)

#define TAKE_CALL() ({ \
    struct cell *cell_ = CELL_OF(CALL_ID); \
    u64 id_ = CELL_ID(CALL_ID); \
    int taken_ = 1; \
    if (LIKELY(HOLD_CELL(cell_, id_))) { \
        RESTORE_CALL(&cell_->call); \
        RELEASE_CELL(cell_, 0); \
    } else if (ONCE(cell_->spilled) && TAKE_FROM_MAP()) { \
        COUNT_SPILLED(cell_, -1); \
    } else { \
        taken_ = 0; \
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
        u64 id_ = ONCE(A->sweep_key.part_0); \
        if (ONCE(cell_->call.since) == A->sweep_since && HOLD_CELL(cell_, id_)) { \
            swept_ = ONCE(cell_->call.since) == A->sweep_since; \
            RELEASE_CELL(cell_, swept_ ? 0 : id_); \
        } \
    } else if (SWEEP_MAP()) { \
        COUNT_SPILLED(CELL_OF(A->sweep_key.part_0), -1); \
        swept_ = 1; \
    } \
    swept_; \
})

/* The program's argument picks the book. */
#define BOOK_SWEPT() ATOMIC_ADD(*AT(A->swept, *(u64 *)ctx), 1)
