/* Comparing values with the filter's table. layout/filter_table.py describes its entries. */

/* A program sets its variable `table` to this once, so that all its tests use the same bank. */
#define TABLE_IN_USE ((u64)&A->tables[(ONCE(A->bank) & 1) * (COUNT(A->tables) / 2)])
#define TABLE(n) (((u64 *)table)[n])

/* A number to compare without a sign. If the entry asks for a sign, the order is that of signed numbers. */
#define IN_ORDER_OF(entry, number) ((u64)(number) ^ (TABLE(entry) & ASKS_FOR_SIGN))

/* 0 if the bytes at `place` fit a pattern, which has a pair of words for each of theirs: its content and its mask. */
#define DIFFERENCE(place, bytes, pairs) ({ \
    u64 difference_ = 0, *value_ = (u64 *)WORDS(place, bytes), *pairs_ = (pairs); \
    EACH_WORD(i_, bytes) { \
        difference_ |= (value_[i_] ^ pairs_[2 * i_]) & pairs_[2 * i_ + 1]; \
        PACE(difference_, i_, bytes); \
    } \
    difference_; \
})

/* What COMPARE_STRING gives, unless it is the negative status of a failed read. */
enum { STRINGS_MATCH, STRINGS_DIFFER };

struct string_pattern {
    u64 later_chunks;
    u64 chunks[MOST_CHUNKS][2 * CHUNK_ROOM / 8];
};

/* Compare the string at `address`, whose first chunk is in `text` already, with a pattern of any length.
 * A later chunk is read into `room` only if the pattern goes on and all before has matched, so never past the
 * string's end. As a function it is optimised once, where a macro would be for each use. */
static __always_inline u64 compare_string(u64 *text, u64 *room, u64 address, struct string_pattern *pattern)
{
#pragma nounroll
    for (u64 chunk = 0;;) {
        /* This spares the compiler its analysis of the loop. The verifier still knows the number. */
        OPAQUE(chunk);
        if (DIFFERENCE(text, CHUNK_ROOM, pattern->chunks[chunk]))
            return STRINGS_DIFFER;
        if (LIKELY(chunk >= ONCE(pattern->later_chunks)))
            return STRINGS_MATCH;
        if (++chunk == MOST_CHUNKS)
            return STRINGS_MATCH;
        text = room;
        long status = PEEK_STRING(text, CHUNK_ROOM, address + chunk * CHUNK_LENGTH);
        if (FAILED(status))
            return status;
    }
}

#define COMPARE_STRING(place, address, entry) compare_string(place, F->chunk, address, (void *)(entry))

/* Looking for a needle anywhere in a string, by the shift-and method: bit N of the state is set while the last N + 1
 * bytes are the needle's first. A suffix is a needle that ends in NUL. */
struct needle {
    u64 is_wanted;
    /* The bit of the needle's last byte, and for each value of a byte the bits of its places. Each takes two words. */
    u64 last[2];
    u64 places[256][2];
};

#define IS_WANTED(needle) (*(volatile u64 *)(needle))

/* It goes on to the end of the word in which `length` ends, so there must be zeros up to there. */
static __always_inline int has_needle(u8 *text, u64 room, u64 length, struct needle *needle)
{
    u64 low = 0, high = 0, found = 0;

#pragma nounroll
    for (u64 at = 0; at < room; at += 8) {
        OPAQUE(at);
        if (at >= length)
            break;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            u64 *places = needle->places[text[at + i]];

            high = (high << 1 | low >> 63) & places[1];
            low = (low << 1 | 1) & places[0];
            found |= (low & needle->last[0]) | (high & needle->last[1]);
            FINISH(found);
        }
    }
    return found != 0;
}

/* If the needle is not in what could be read of a string, nobody knows whether it is in the rest. */
enum { TOO_LONG_TO_TELL = -7, NO_ROOM_TO_SEARCH = -16 };
#define SEARCH(text, room, length, is_cut, needle) \
    (has_needle((u8 *)(text), room, length, (void *)(needle)) ? STRINGS_MATCH : (is_cut) ? TOO_LONG_TO_TELL : STRINGS_DIFFER)

#define SEARCH_COPY(place, size, may_be_cut, needle) \
    SETTLE((s64)SEARCH(place, size, size, (may_be_cut) && CUT_MARK(place, size), needle))

/* The string is read into a scratch block, so that a program needs none for as long as its patterns are prefixes. */
#define SEARCH_STRING(address, needle) ({ \
    struct scratch *room_; \
    s64 outcome_ = NO_ROOM_TO_SEARCH; \
    if (CLAIM(room_)) { \
        u8 *text_ = (void *)room_->words; \
        CUT_MARK(text_, SEARCHED_SIZE) = 0; \
        outcome_ = PEEK_MARKED_STRING(text_, SEARCHED_SIZE, address); \
        if (!FAILED(outcome_)) { \
            u64 length_ = SETTLE(outcome_); \
            u8 *end_ = ELEMENT(text_, length_, SEARCHED_SIZE + 1); \
            _Pragma("unroll") for (int i_ = 0; i_ < 8; i_++) \
                ((volatile u8 *)end_)[i_] = 0; \
            outcome_ = SEARCH(text_, SEARCHED_SIZE, length_, CUT_MARK(text_, SEARCHED_SIZE), needle); \
        } \
        RELEASE(room_); \
    } \
    SETTLE(outcome_); \
})
