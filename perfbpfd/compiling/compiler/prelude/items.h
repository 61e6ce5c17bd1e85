/* What is outstanding. A start adds an item under F->item_key, and its end removes it. layout/items.py has the structs.
 *
 * An account adds up the items of one process with one set of labels. With a profile, a group adds up those of an
 * account that have one stack. So the daemon need not read the items. Each item names its holder: its group, or else
 * its account. The ids of holders are hashes, whose lowest bits are the flags HOLDER_IS_GROUP and STACK_IS_UNIQUE.
 *
 * A program that uses these macros defines HAS_GROUPS. */

enum { NEXT_HOLDER_ID = 4, TRIES_TO_JOIN = 3, TRIES_TO_REPLACE = 32 };
/* The count of a holder that the sweep is about to remove. */
#define HOLDER_IS_CLOSED (1ULL << 63)

/* An id for a holder in the frame, from all its words from `first` on. */
#define HOLDER_ID(holder, first) ({ \
    u64 hash_ = 1, *words_at_ = (u64 *)WORDS(&(holder).first, sizeof(holder)); \
    EACH_WORD(i_, sizeof(holder) - offsetof(typeof(holder), first)) \
        MIX(hash_, words_at_[i_]); \
    hash_ & -NEXT_HOLDER_ID; \
})

/* Tell the account whose it is. The three numbers together change at each fork and each exec. */
#define FILL_OWNER(leader_at, pid_at, started_at, execs_at) do { \
    u64 leader_ = KNOWN_FIELD(u64, typed_task(), leader_at); \
    F->account.pid = KNOWN_FIELD(u32, leader_, pid_at); \
    F->account.started = KNOWN_FIELD(u64, leader_, started_at); \
    F->account.execs = KNOWN_FIELD(u64, leader_, execs_at); \
    F->account.leader = PLAIN(leader_); \
} while (0)

/* Add F->item to the holder that `model` describes, which is made if need be. It gives that, or NULL if the map is
 * full. If the holder has just been closed, the model gets another id: the daemon adds up those that print alike. */
#define JOIN(map, model) ({ \
    typeof(model) *joined_ = 0; \
    (model).count = (model).sum = 0; \
    _Pragma("nounroll") for (int try_ = 0; try_ < TRIES_TO_JOIN; try_++) { \
        typeof(model) *found_ = map_lookup(MAP(map), &(model).id); \
        if (UNLIKELY(!found_)) { \
            map_update(MAP(map), &(model).id, &(model), IF_NEW); \
            if (!(found_ = map_lookup(MAP(map), &(model).id))) \
                break; \
        } \
        if (LIKELY(!FAILED(FETCH_AND_ADD(found_->count, 1)))) { \
            if (LIKELY(ONCE(found_->id) == (model).id)) { \
                ATOMIC_ADD(found_->sum, F->item.weight); \
                joined_ = found_; \
                break; \
            } \
            /* The kernel has given its memory to another holder since the lookup. */ \
            ATOMIC_ADD(found_->count, -1); \
        } \
        (model).id += NEXT_HOLDER_ID; \
    } \
    joined_; \
})

/* Take an item out of the sums of its holders. Those of a process that has ended may be gone. */
#define SUBTRACT_ITEM(its_holder, its_weight) do { \
    u64 holder_ = (its_holder), weight_ = (its_weight); \
    word = holder_; \
    if (HAS_GROUPS && holder_ & HOLDER_IS_GROUP) { \
        struct group *group_ = map_lookup(MAP(GROUPS_MAP), &word); \
        if (!group_) \
            break; \
        u64 account_id_ = ONCE(group_->account); \
        ATOMIC_ADD(group_->sum, -weight_); \
        ATOMIC_ADD(group_->count, -1); \
        if (holder_ & STACK_IS_UNIQUE) \
            map_delete(MAP(GROUPS_MAP), &word); \
        word = account_id_; \
    } \
    struct account *account_ = map_lookup(MAP(ACCOUNTS_MAP), &word); \
    if (!account_) \
        break; \
    if (HAS_GROUPS && !(holder_ & HOLDER_IS_GROUP)) \
        ATOMIC_ADD(account_->without_stack, -weight_); \
    ATOMIC_ADD(account_->sum, -weight_); \
    ATOMIC_ADD(account_->count, -1); \
} while (0)

/* End the item in a map with the key in the frame, if it began before a time. It gives whether it did.
 * Whoever swaps an item's time for 0 has it, so that no two programs both subtract it. */
#define END_ITEM_IN(map, before) ({ \
    struct item *item_ = map_lookup(MAP(map), &F->item_key); \
    u64 since_ = item_ ? ONCE(item_->since) : 0; \
    int has_it_ = since_ && since_ <= (before) && SWAP_IF(item_->since, since_, 0) == since_; \
    if (has_it_) { \
        u64 its_holder_ = ONCE(item_->holder), its_weight_ = ONCE(item_->weight); \
        map_delete(MAP(map), &F->item_key); \
        SUBTRACT_ITEM(its_holder_, its_weight_); \
    } \
    has_it_; \
})
/* An item that moves is in its new map before it leaves the earlier one, so looking in this order cannot miss it. */
#define END_EARLIER_ITEM(before) (UNLIKELY(ONCE(A->are_items_moving)) && END_ITEM_IN(EARLIER_ITEMS_MAP, before))
#define END_ITEM(before) (END_EARLIER_ITEM(before) || END_ITEM_IN(ITEMS_MAP, before))
#define ANY_TIME (~0ULL)

/* Add F->item, with the account and the group in the frame. If `stack_id` is 0, or no group has room, it gets none.
 * An earlier item with its key has ended unseen. If another program is just ending that, this one waits a moment. */
#define BEGIN_ITEM(stack_id) do { \
    F->item.since = now(); \
    F->account.without_stack = 0; \
    F->account.id = HOLDER_ID(F->account, leader); \
    struct account *own_account_ = JOIN(ACCOUNTS_MAP, F->account); \
    if (!own_account_) \
        LEAVE(pending_full); \
    F->item.holder = F->account.id; \
    if (HAS_GROUPS) { \
        F->group.since = F->item.since; \
        F->group.account = F->account.id; \
        F->group.stack = (stack_id); \
        F->group.id = HOLDER_ID(F->group, account) | HOLDER_IS_GROUP | (F->group.stack & STACK_IS_UNIQUE); \
        if (F->group.stack && JOIN(GROUPS_MAP, F->group)) \
            F->item.holder = F->group.id; \
        else \
            ATOMIC_ADD(own_account_->without_stack, F->item.weight); \
    } \
    if (END_EARLIER_ITEM(ANY_TIME)) \
        BOOK(replaced); \
    long added_ = (int)map_update(MAP(ITEMS_MAP), &F->item_key, &F->item, IF_NEW); \
    if (UNLIKELY(added_ == ALREADY_THERE)) { \
        if (END_ITEM_IN(ITEMS_MAP, ANY_TIME)) \
            BOOK(replaced); \
        _Pragma("nounroll") for (int try_ = 0; try_ < TRIES_TO_REPLACE && added_ == ALREADY_THERE; try_++) \
            added_ = (int)map_update(MAP(ITEMS_MAP), &F->item_key, &F->item, IF_NEW); \
    } \
    if (UNLIKELY(added_)) { \
        SUBTRACT_ITEM(F->item.holder, F->item.weight); \
        if (added_ == ALREADY_THERE) \
            LEAVE(busy); \
        LEAVE(pending_full); \
    } \
} while (0)

/* The keeper: the program by which the daemon asks after owners, and removes what no longer counts. Its arguments are
 * a KeeperCommand of layout/items.py, and those of that command. */

/* Whether a process has ended or has run another program. The memory of its first thread may have been freed.
 * That then still says that the thread is dead, or it no longer has the process's numbers. */
enum { TASK_EXIT_DEAD = 0x10 };
#define OWNER_IS_GONE(pid_at, started_at, execs_at, exit_state_at, signal_at, live_at) ({ \
    u64 leader_ = ARGUMENT(1); \
    (u32)PLAIN_AT(leader_ + (pid_at)) != ARGUMENT(2) || PLAIN_AT(leader_ + (started_at)) != ARGUMENT(3) \
        || PLAIN_AT(leader_ + (execs_at)) != ARGUMENT(4) \
        || (u32)PLAIN_AT(leader_ + (exit_state_at)) == TASK_EXIT_DEAD \
        || !(u32)PLAIN_AT(PLAIN_AT(leader_ + (signal_at)) + (live_at)); \
})
#define ARGUMENT(number) KNOWN_FIELD(u64, ctx, 8 * (number))

#define REMOVE_HOLDER(map) do { \
    word = ARGUMENT(1); \
    u64 *count_ = map_lookup(MAP(map), &word); \
    if (count_ && (!ARGUMENT(2) || !SWAP_IF(*count_, 0, HOLDER_IS_CLOSED))) \
        map_delete(MAP(map), &word); \
} while (0)

/* Run the statement that follows with each key that the daemon has put into the arena. */
#define FOR_EACH_GIVEN_KEY() \
    _Pragma("nounroll") for (u64 turn_ = 0; turn_ < COUNT(A->given_keys) && turn_ < ARGUMENT(1) && ({ \
        OPAQUE(turn_); \
        COPY(&F->item_key, AT(A->given_keys, turn_), sizeof(F->item_key)); \
        1; \
    }); turn_++)

/* Remove an item without subtracting it, if it is still the one that began at this time. It gives whether it did. */
#define DISCARD_ITEM(map, item, began) \
    ((item) && (began) && SWAP_IF((item)->since, began, 0) == (began) && (map_delete(MAP(map), &F->item_key), 1))

/* An item joins its holder before it is added, so one whose holder is missing will never count again. */
#define REMOVE_IF_ORPHAN() do { \
    struct item *orphan_ = map_lookup(MAP(ITEMS_MAP), &F->item_key); \
    if (!orphan_) \
        break; \
    u64 began_ = ONCE(orphan_->since); \
    word = ONCE(orphan_->holder); \
    if (HAS_GROUPS && word & HOLDER_IS_GROUP ? !map_lookup(MAP(GROUPS_MAP), &word) \
                                             : !map_lookup(MAP(ACCOUNTS_MAP), &word)) \
        DISCARD_ITEM(ITEMS_MAP, orphan_, began_); \
} while (0)

/* Move an item from the earlier map. One that finds no room is ended, and counted in `dropped`. */
#define MOVE_ITEM(dropped) do { \
    struct item *earlier_ = map_lookup(MAP(EARLIER_ITEMS_MAP), &F->item_key); \
    if (!earlier_) \
        break; \
    struct item moved_ = *earlier_; \
    if (!moved_.since) \
        break; \
    if (map_update(MAP(ITEMS_MAP), &F->item_key, &moved_, IF_NEW)) { \
        dropped = SETTLE(dropped + END_ITEM_IN(EARLIER_ITEMS_MAP, ANY_TIME)); \
    } else if (!DISCARD_ITEM(EARLIER_ITEMS_MAP, earlier_, moved_.since)) { \
        /* Its end has come meanwhile. */ \
        struct item *copy_ = map_lookup(MAP(ITEMS_MAP), &F->item_key); \
        DISCARD_ITEM(ITEMS_MAP, copy_, moved_.since); \
    } \
} while (0)

#define RUN_KEEPER(is_gone) do { \
    u64 command_ = ARGUMENT(0), dropped_ = SETTLE(0); \
    if (command_ == KEEPER_IS_GONE) \
        return is_gone; \
    if (command_ == KEEPER_REMOVE_ACCOUNT) \
        REMOVE_HOLDER(ACCOUNTS_MAP); \
    if (HAS_GROUPS && command_ == KEEPER_REMOVE_GROUP) \
        REMOVE_HOLDER(GROUPS_MAP); \
    if (command_ == KEEPER_REMOVE_ORPHANS) \
        FOR_EACH_GIVEN_KEY() REMOVE_IF_ORPHAN(); \
    if (command_ == KEEPER_MOVE_ITEMS) \
        FOR_EACH_GIVEN_KEY() MOVE_ITEM(dropped_); \
    return dropped_; \
} while (0)
