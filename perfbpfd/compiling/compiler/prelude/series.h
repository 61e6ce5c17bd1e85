/* Finding the series for a set of labels. Each metric with labels has its own slots and its own map of keys. */

/* A program defines KEY_m(STEP) for metric number `m`, as a series of these two. It takes a step for each word of the
 * key at `ours_` that is in use, and gathers the result in `sum_`. After a word of zeros, a string has only zeros. */
#define ALL_WORDS(STEP, first, end) \
    _Pragma("unroll") for (u64 i_ = first; i_ < end; i_++) { \
        STEP(i_, ours_[i_]); \
        PACE(sum_, i_ - first, 8 * (end - first)); \
    }
#define WORDS_IN_USE(STEP, first, end) \
    _Pragma("nounroll") for (u64 piece_ = first; piece_ < end; piece_ += PIECE_WORDS) { \
        u64 last_; \
        _Pragma("unroll") for (u64 i_ = 0; i_ < PIECE_WORDS; i_++) { \
            last_ = ours_[piece_ + i_]; \
            STEP(piece_ + i_, last_); \
            PACE(sum_, i_, 8 * PIECE_WORDS); \
        } \
        if (LIKELY(!last_)) \
            break; \
    }
#define COMPARE_WORD(i, ours) (sum_ |= theirs_[i] ^ (ours))
#define HASH_WORD(i, ours) (sum_ = sum_ * 0x100000001b3ULL + (ours))

/* Whether a slot has the key in the frame. Its state is loaded first, into the variable `its_state`: a slot that was
 * taken for another key must not be seen with its new state and its old key. */
#define HOLDS_KEY(m, slot, its_state) ({ \
    its_state = ONCE((slot)->state); \
    u64 sum_ = 0, *theirs_ = (u64 *)WORDS(&(slot)->key, sizeof(F->key_##m)); \
    u64 *ours_ = (u64 *)WORDS(&F->key_##m, sizeof(F->key_##m)); \
    ORDER_AFTER(theirs_, its_state); \
    KEY_##m(COMPARE_WORD) \
    if (sizeof(F->key_##m) > 8) \
        OPAQUE(sum_); \
    !sum_; \
})

#define IS_IN_USE(state) ((state) == SLOT_LIVE || (state) == SLOT_SPLIT)

/* A key's place in the table `shortcuts`, whose entries are numbers of slots. */
#define SHORTCUT_OF(m, key) ({ \
    u64 sum_ = 0, *ours_ = (u64 *)WORDS(&(key), sizeof(key)); \
    KEY_##m(HASH_WORD) \
    INDEX_OF_HASH(sum_, A->shortcuts_##m); \
})
/* This CPU's own slot for keys with this shortcut. The lanes of all CPUs are the first slots. */
#define LANE(m, lanes, shortcut) AT(A->slots_##m, CPU_INDEX * (lanes) + ((shortcut) & ((lanes) - 1)))

enum { TRIES_FOR_A_FREE_SLOT = 8, HITS_BETWEEN_LOOKS = 64, LONGEST_KEY_COPIED_INLINE = 256 };

/* Begins a rare path. The compiler would otherwise keep addresses in the arena for it, at a cost to every hit. */
#define FORGET_ADDRESSES() do { \
    A = THE_ARENA; \
    OPAQUE(A); \
} while (0)

/* Give a free slot the key in the frame. It gives false if another program was first. */
#define TAKE_SLOT(m, slot) ({ \
    int is_taken_ = SWAP_IF((slot)->state, SLOT_FREE, SLOT_CLAIMED) == SLOT_FREE; \
    if (is_taken_) { \
        ATOMIC_ADD(A->claims_##m, 1); \
        if (sizeof(F->key_##m) > LONGEST_KEY_COPIED_INLINE) \
            read_kernel(&(slot)->key, sizeof(F->key_##m), (u64)&F->key_##m); \
        else \
            COPY(&(slot)->key, &F->key_##m, sizeof(F->key_##m)); \
        PUBLISH((slot)->state, SLOT_LIVE - SLOT_CLAIMED); \
    } \
    is_taken_; \
})

/* The words of the series for the key of metric number `m`, which is in the frame.
 *
 * A shortcut leads to the slot of the first key that hashes to it, and only later ones go into the map of keys. Both
 * give hints, which are checked against the slot. A shortcut that is still 0 has never had a key, so the map need not
 * be asked. A new key takes a free slot. Two CPUs may both take one for the same key: the loser counts its hit in its
 * own slot, as an orphan, and the daemon adds the two up. With no slot left, the hit goes to the overflow series. */
#define FIND_SERIES(m, keys_map, lanes) ({ \
    __label__ in_use_, found_, done_; \
    u64 *series_, number_, shortcut_ = SHORTCUT_OF(m, F->key_##m), hint_ = ONCE(A->shortcuts_##m[shortcut_]); \
    struct slot_##m *slot_ = AT(A->slots_##m, hint_); \
    u64 its_state_; \
    if (LIKELY(HOLDS_KEY(m, slot_, its_state_))) { \
        if (LIKELY(its_state_ == SLOT_LIVE)) \
            goto found_; \
        if (its_state_ == SLOT_SPLIT) \
            goto in_use_; \
    } \
    FORGET_ADDRESSES(); \
    u64 is_vacant_ = SETTLE(!hint_ || !IS_IN_USE(its_state_) || SHORTCUT_OF(m, slot_->key) != shortcut_); \
    u64 *known_ = hint_ ? map_lookup(MAP(keys_map), &F->key_##m) : 0; \
    if (known_) { \
        number_ = ONCE(*known_); \
        slot_ = AT(A->slots_##m, number_); \
        if (HOLDS_KEY(m, slot_, its_state_) && IS_IN_USE(its_state_)) { \
            if (is_vacant_) \
                SWAP_IF(*AT(A->shortcuts_##m, shortcut_), hint_, number_); \
            goto in_use_; \
        } \
    } \
    _Pragma("nounroll") \
    for (int try_ = 0; try_ < TRIES_FOR_A_FREE_SLOT && ONCE(A->cursor_##m) < ONCE(A->free_count_##m); try_++) { \
        u64 next_ = FETCH_AND_ADD(A->cursor_##m, 1); \
        if (next_ >= COUNT(A->free_##m)) \
            break; \
        word = ONCE(*AT(A->free_##m, next_)); \
        if (word >= COUNT(A->slots_##m)) \
            break; \
        slot_ = AT(A->slots_##m, word); \
        if (!TAKE_SLOT(m, slot_)) \
            continue; \
        if (is_vacant_ ? SWAP_IF(*AT(A->shortcuts_##m, shortcut_), hint_, word) != hint_ \
                       : map_update(MAP(keys_map), &F->key_##m, &word, IF_NEW)) \
            ONCE(slot_->state) = SLOT_ORPHAN; \
        goto found_; \
    } \
    series_ = CPU->series_##m; \
    goto done_; \
in_use_: \
    FORGET_ADDRESSES(); \
    if ((lanes) && its_state_ == SLOT_SPLIT) { \
        struct slot_##m *lane_ = LANE(m, lanes, shortcut_); \
        if (HOLDS_KEY(m, lane_, its_state_) && its_state_ == SLOT_LIVE) \
            slot_ = lane_; \
    } \
found_: \
    series_ = slot_->series; \
done_: \
    series_; \
})

/* Count a hit. It gives true for one in every HITS_BETWEEN_LOOKS. */
#define COUNT_AND_TELL(place) (!(FETCH_AND_ADD(place, 1) & (HITS_BETWEEN_LOOKS - 1)))

/* Look whether several CPUs add to a series, each of which takes its cache line from the others. If so its slot is
 * marked as split, and each of them takes its lane for that key, unless another busy key has it. From then on they
 * only read the shared slot. The daemon adds the lanes to the series, and frees those that have become quiet. */
#define LOOK_FOR_SHARING(m, lanes, series) do { \
    FORGET_ADDRESSES(); \
    u64 shortcut_ = SHORTCUT_OF(m, F->key_##m), cpu_ = CPU_INDEX + 1; \
    u64 offset_ = (char *)(series) - (char *)A->slots_##m; \
    OPAQUE(offset_); \
    u64 number_ = offset_ / sizeof(struct slot_##m); \
    if (number_ < COUNT(A->cpus) * (lanes) || number_ >= COUNT(A->slots_##m)) \
        break; \
    u64 *last_cpu_ = AT(A->last_cpus_##m, number_ & (COUNT(A->last_cpus_##m) - 1)), last_ = ONCE(*last_cpu_); \
    struct slot_##m *shared_ = AT(A->slots_##m, number_), *lane_ = LANE(m, lanes, shortcut_); \
    ONCE(*last_cpu_) = number_ << 32 | cpu_; \
    if (last_ >> 32 == number_ && (u32)last_ != cpu_) \
        SWAP_IF(shared_->state, SLOT_LIVE, SLOT_SPLIT); \
    if (ONCE(shared_->state) == SLOT_SPLIT && ONCE(lane_->state) == SLOT_FREE) \
        TAKE_SLOT(m, lane_); \
} while (0)

/* Make this hit its bucket's exemplar, unless another program is just doing so. The version is odd meanwhile. */
#define KEEP_EXEMPLAR(m, exemplars, bucket, buckets, its_value) do { \
    u64 bucket_ = SETTLE(bucket); \
    struct exemplar_##m *exemplar_ = ELEMENT((struct exemplar_##m *)(exemplars), bucket_, buckets); \
    u64 version_ = ONCE(exemplar_->version) & ~1ULL; \
    F->latest_##m.time = now(); \
    F->latest_##m.value = (its_value); \
    if (SWAP_IF(exemplar_->version, version_, version_ + 1) == version_) { \
        COPY(&exemplar_->latest, &F->latest_##m, sizeof(F->latest_##m)); \
        PUBLISH(exemplar_->version, 1); \
    } \
} while (0)
