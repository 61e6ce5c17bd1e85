/* `outermost`. The map OUTER_MAP has an entry for each call that is pending, under the key F->call.nest, which names
 * its stack. A start that finds one there is inside that call, unless that call turns out to be over.
 * Whoever takes a pending call also removes its entry. */

#define FORGET_OUTER(call) map_delete(MAP(OUTER_MAP), &(call)->nest)

/* Take the call whose id is in F->match, if it is pending, and count it in a book. This overwrites F->call. */
#define ABANDON_CALL(book) do { \
    if (UNLIKELY(TAKE_CALL())) { \
        FORGET_OUTER(&F->call); \
        BOOK(book); \
    } \
} while (0)

/* Whether the call at F->outer is inside an earlier one on its stack. After a longjmp it is not: it is then higher on
 * the stack, or another address has replaced the earlier one's return address. `slot` is where its own lies, or 0. */
#define IS_INSIDE(earlier, slot) ({ \
    u64 distance_ = (earlier)->position - F->outer.position, expected_ = (earlier)->return_address; \
    word = expected_; \
    if (!distance_ && F->outer.return_address) \
        word = F->outer.return_address; \
    else if ((slot) && read_user(&word, 8, (slot) + distance_)) \
        word = expected_; \
    (s64)distance_ >= 0 && (!expected_ || word == expected_); \
})

/* Leave if this call is inside another. One that was left by a longjmp need not show that, so none hides later calls
 * for longer than the probe's timeout. */
#define LEAVE_IF_INSIDE(slot) do { \
    struct outer *earlier_ = map_lookup(MAP(OUTER_MAP), &F->nest); \
    if (earlier_) { \
        u64 timeout_ = ONCE(A->timeout), age_ = now() - earlier_->since; \
        CALL_ID = earlier_->id; \
        if (!IS_INSIDE(earlier_, slot)) \
            ABANDON_CALL(missed_return); \
        else if (age_ > (timeout_ == NO_TIMEOUT ? LONGEST_HIDING : timeout_)) \
            ABANDON_CALL(expired); \
        else \
            LEAVE(filtered); \
        CALL_ID = F->outer.id; \
    } \
} while (0)

#define SAVE_OUTERMOST_CALL() do { \
    F->call.nest = F->nest; \
    F->outer.since = now(); \
    SAVE_CALL(missed_return); \
    if (UNLIKELY(map_update(MAP(OUTER_MAP), &F->nest, &F->outer, 0))) \
        ABANDON_CALL(pending_full); \
} while (0)

/* For the sweeper, before it closes a start. */
#define FORGET_SWEPT_OUTER() do { \
    u64 number_ = ONCE(A->sweep_cell); \
    if (number_ < COUNT(A->cells)) { \
        struct cell *cell_ = AT(A->cells, number_); \
        if (cell_->call.since == A->sweep_since) \
            FORGET_OUTER(&cell_->call); \
    } else { \
        struct call *call_ = map_lookup(MAP(PENDING_MAP), &A->sweep_key); \
        if (call_ && call_->since == A->sweep_since) \
            FORGET_OUTER(call_); \
    } \
} while (0)
