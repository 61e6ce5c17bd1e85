/* Finding the series for a set of labels. Each metric with labels has its own slots and its own map of keys. */

/* Whether a slot is live and has this key. Its state is loaded first: a slot that was taken for another key must
 * not be seen with its new state and its old key. */
#define HOLDS_KEY(slot, wanted) ({ \
    u64 differs_ = ONCE((slot)->state) ^ SLOT_LIVE; \
    u64 *theirs_ = (u64 *)WORDS(&(slot)->key, sizeof(wanted)), *ours_ = (u64 *)WORDS(&(wanted), sizeof(wanted)); \
    ORDER_AFTER(theirs_, differs_); \
    EACH_WORD(i_, sizeof(wanted)) { \
        differs_ |= theirs_[i_] ^ ours_[i_]; \
        PACE(differs_, i_, sizeof(wanted)); \
    } \
    OPAQUE(differs_); \
    !differs_; \
})

#define HASH_OF(key) ({ \
    u64 hash_ = 0, *key_ = (u64 *)WORDS(&(key), sizeof(key)); \
    EACH_WORD(i_, sizeof(key)) { \
        hash_ = hash_ * 0x100000001b3ULL + key_[i_]; \
        PACE(hash_, i_, sizeof(key)); \
    } \
    hash_; \
})

enum { TRIES_FOR_A_FREE_SLOT = 8 };

/* The words of the series for the key of metric number `m`, which is in the frame.
 *
 * The cache `recent` is tried first, and then the map of keys. Both only give hints, which are checked against the
 * slot. A new key takes a free slot. Two CPUs may both take one for the same key: the loser counts its hit in its
 * own slot, as an orphan, and the daemon adds the two up. With no slot left, the hit goes to the overflow series. */
#define FIND_SERIES(m, keys_map) ({ \
    __label__ found_; \
    u64 *series_, number_, *recent_ = &A->recent_##m[INDEX_OF_HASH(HASH_OF(F->key_##m), A->recent_##m)]; \
    struct slot_##m *slot_ = AT(A->slots_##m, ONCE(*recent_)); \
    if (LIKELY(HOLDS_KEY(slot_, F->key_##m))) { \
        series_ = slot_->series; \
        goto found_; \
    } \
    u64 *known_ = map_lookup(MAP(keys_map), &F->key_##m); \
    if (known_) { \
        number_ = ONCE(*known_); \
        slot_ = AT(A->slots_##m, number_); \
        if (HOLDS_KEY(slot_, F->key_##m)) { \
            ONCE(*recent_) = number_; \
            series_ = slot_->series; \
            goto found_; \
        } \
    } \
    _Pragma("nounroll") \
    for (int try_ = 0; try_ < TRIES_FOR_A_FREE_SLOT && ONCE(A->cursor_##m) < ONCE(A->free_count_##m); try_++) { \
        u64 next_ = FETCH_AND_ADD(A->cursor_##m, 1); \
        if (next_ >= COUNT(A->free_##m)) \
            break; \
        number_ = ONCE(*AT(A->free_##m, next_)); \
        if (number_ >= COUNT(A->slots_##m)) \
            break; \
        slot_ = AT(A->slots_##m, number_); \
        if (SWAP_IF(slot_->state, SLOT_FREE, SLOT_CLAIMED) != SLOT_FREE) \
            continue; \
        ATOMIC_ADD(A->claims_##m, 1); \
        COPY(&slot_->key, &F->key_##m, sizeof(F->key_##m)); \
        PUBLISH(slot_->state, SLOT_LIVE - SLOT_CLAIMED); \
        word = number_; \
        if (map_update(MAP(keys_map), &F->key_##m, &word, IF_NEW)) \
            ONCE(slot_->state) = SLOT_ORPHAN; \
        series_ = slot_->series; \
        goto found_; \
    } \
    series_ = CPU->series_##m; \
found_: \
    series_; \
})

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
