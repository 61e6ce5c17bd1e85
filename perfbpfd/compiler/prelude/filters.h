/* Comparing values with the filter's table. layout/filter_table.py describes its entries. */

/* A program sets its variable `table` to this once, so that all its tests use the same bank. */
#define TABLE_IN_USE ((u64)&A->tables[(ONCE(A->bank) & 1) * (COUNT(A->tables) / 2)])
#define TABLE(n) (((u64 *)table)[n])

/* A number to compare without a sign. If the entry's constant is negative, the order is that of signed numbers. */
#define IN_ORDER_OF(entry, number) ((u64)(number) ^ (TABLE(entry) & NEGATIVE_CONSTANT))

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

#define COMPARE_STRING(address, entry) compare_string(F->text, F->chunk, address, (void *)(entry))
