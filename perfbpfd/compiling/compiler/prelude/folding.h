/* Folding a string before it takes a series: a statement to its shape, and a path to its route.
 * Both work in the room of a struct spelling, with a routine that the kernel repeats. */

/* So much of a string is read, with its NUL. If it fills that, it may go on. */
enum { FOLDED_SIZE = SEARCHED_SIZE + 2, MOST_SEGMENTS_OF_ROUTE = 64 };

struct folding {
    char text[SEARCHED_SIZE + 8], source[SEARCHED_SIZE + 8];
    u64 at, length, state;
    /* For a statement. Words are in upper case, and only their last 8 bytes are kept. */
    u64 needs_space, is_after_value, word, word_at, last_word, closer, hash, depth;
    /* For a path: the hash of each segment, which is 0 for an empty one. */
    u64 segments[MOST_SEGMENTS_OF_ROUTE + 1];
};
_Static_assert(sizeof(struct folding) <= SPELLING_SIZE, "frames are laid out for another size");

#define FOLDED_BYTE(work, index) (*(u8 *)ELEMENT((work)->source, index, FOLDED_SIZE + 2))
#define HASH_WITH_BYTE(hash, byte) (((hash) ^ (byte)) * TEXT_HASH_FACTOR | 1)

/* Read the string, and repeat a routine on it. It gives the status of the read. */
#define FOLD(routine, room, address) ({ \
    struct folding *work_ = (room); \
    long size_ = PEEK_STRING(work_->source, FOLDED_SIZE, address); \
    ZERO(&work_->at, offsetof(struct folding, segments[1]) - offsetof(struct folding, at)); \
    if (size_ > 0) \
        REPEAT(routine, 2 * FOLDED_SIZE, &work_); \
    SETTLE(size_); \
})

/* Paths. `length` counts the slashes. */

/* The routine ROUTE: take the next few bytes of a path, up to its query. */
static __always_inline int fold_path_step(struct folding *work)
{
#pragma unroll
    for (u64 turn = 0; turn < 4; turn++) {
        u8 byte = FOLDED_BYTE(work, work->at);

        if (!byte || byte == '?')
            return 1;
        work->at++;
        if (byte == '/' && work->length < MOST_SEGMENTS_OF_ROUTE)
            work->length++;
        u64 *segment = AT(work->segments, work->length);

        *segment = byte == '/' ? 0 : HASH_WITH_BYTE(*segment, byte);
        FINISH(segment);
    }
    return 0;
}

#define FOLD_PATH(room, address) FOLD(ROUTE, room, address)
#define SEGMENT(room, number) (((struct folding *)(room))->segments[number])
#define SLASHES(room) (((struct folding *)(room))->length)
#define IS_WHOLE_PATH(room) (((struct folding *)(room))->at < FOLDED_SIZE - 1)

/* Statements. */

enum {
    IN_SQL, IN_WORD, IN_NUMBER, IN_STRING, IN_ESCAPED_STRING, IN_NAME, IN_TAG, IN_DOLLARS,
    IN_LINE, IN_COMMENT, IN_DOUBT,
};
#define SQL_WORD(a, b, c, d, e) ((u64)(a) << 32 | (u64)(b) << 24 | (c) << 16 | (d) << 8 | (e))

static __always_inline int is_digit(u8 byte)
{
    return (u8)(byte - '0') <= 9;
}

static __always_inline int is_letter(u8 byte)
{
    return (u8)((byte | 0x20) - 'a') <= 'z' - 'a';
}

static __always_inline int is_in_word(u8 byte)
{
    return is_letter(byte) || is_digit(byte) || byte == '_' || byte >= 0x80;
}

static __always_inline void put_byte(struct folding *work, u8 byte)
{
    *ELEMENT(work->text, work->length++, sizeof(work->text)) = byte;
}

static __always_inline void begin_token(struct folding *work, u8 byte, u64 state, u64 is_value)
{
    if (work->needs_space && work->length)
        put_byte(work, ' ');
    work->word_at = work->length;
    put_byte(work, byte);
    work->needs_space = 0;
    work->state = state;
    work->is_after_value = is_value;
    work->last_word = state == IN_WORD ? work->word : 0;
    work->word = state == IN_WORD ? byte & ~0x20 : 0;
}

/* Take a byte between tokens. It gives how many bytes it has taken. */
static __always_inline int begin_next_token(struct folding *work, u8 byte, u8 next)
{
    /* A minus belongs to its number unless a value comes before it. A word is taken for one if no space follows it. */
    int is_sign = byte == '-' && !work->is_after_value && (!work->word || work->needs_space);
    int leads_number = is_digit(next) ? is_sign || byte == '.' || byte == '$' : is_sign && next == '.';
    u64 state = IN_SQL;

    if (byte <= ' ') {
        work->needs_space = 1;
        return 1;
    }
    if ((byte == '-' && next == '-') || (byte == '/' && next == '*')) {
        work->needs_space = work->depth = 1;
        work->state = byte == '-' ? IN_LINE : IN_COMMENT;
        return 2;
    }
    if (is_digit(byte) || leads_number)
        state = IN_NUMBER;
    else if (byte == '\'' || byte == '$')
        state = byte == '$' ? IN_TAG : IN_STRING;
    else if (byte == '"' || byte == '`')
        state = IN_NAME;
    else if (is_in_word(byte))
        state = IN_WORD;
    int is_literal = state != IN_SQL && state != IN_WORD && state != IN_NAME;
    int ends_value = is_literal || state == IN_NAME || byte == ')' || byte == ']' || byte == '?';

    work->closer = byte;
    work->hash = 0;
    begin_token(work, is_literal ? '?' : byte, state, ends_value);
    return 1;
}

/* Take a byte of a word, or the one after it. TRUE, FALSE and NULL are literals, except in IS NULL and its like. */
static __always_inline int continue_word(struct folding *work, u8 byte)
{
    u64 word = work->word, last = work->last_word;

    if (is_in_word(byte) || byte == '$') {
        work->word = word << 8 | (byte & ~0x20);
        put_byte(work, byte);
        return 1;
    }
    int is_prefix = byte == '\'' && (word == 'E' || word == 'B' || word == 'X' || word == 'N');
    int is_constant = word == SQL_WORD(0, 'T', 'R', 'U', 'E') || word == SQL_WORD('F', 'A', 'L', 'S', 'E')
                   || word == SQL_WORD(0, 'N', 'U', 'L', 'L');

    work->state = IN_SQL;
    if (is_prefix || (is_constant && last != SQL_WORD(0, 0, 0, 'I', 'S') && last != SQL_WORD(0, 0, 'N', 'O', 'T'))) {
        work->length = work->word_at;
        begin_token(work, '?', !is_prefix ? IN_SQL : word == 'E' ? IN_ESCAPED_STRING : IN_STRING, 1);
    }
    return is_prefix;
}

/* Take a byte of a string. Servers differ on whether \' ends one, and a wrong guess would let its rest out. */
static __always_inline int continue_string(struct folding *work, u8 byte, u8 next)
{
    if (byte == '\\' && next == '\'' && work->state == IN_STRING)
        work->state = IN_DOUBT;
    if (byte == '\\' && (next == '\\' || (next && work->state == IN_ESCAPED_STRING)))
        return 2;
    if (byte == '\'' && next != '\'')
        work->state = IN_SQL;
    return byte == '\'' && next == '\'' ? 2 : 1;
}

/* Take a byte of $tag$text$tag$. `hash` is that of the bytes since the last dollar sign. */
static __always_inline void continue_dollars(struct folding *work, u8 byte)
{
    if (byte != '$') {
        work->hash = HASH_WITH_BYTE(work->hash, byte);
    } else if (work->state == IN_TAG) {
        work->closer = work->hash;
        work->hash = ~work->hash;
        work->state = IN_DOLLARS;
    } else {
        work->state = work->hash == work->closer ? IN_SQL : IN_DOLLARS;
        work->hash = 0;
    }
}

/* The routine SQL: take the next byte or two of a statement. What is cut, or in doubt, ends in an ellipsis. */
static __always_inline int fold_sql_step(struct folding *work)
{
    u8 byte = FOLDED_BYTE(work, work->at), next = FOLDED_BYTE(work, work->at + 1);
    u64 state = work->state, taken = 1;

    if (state == IN_WORD) {
        taken = continue_word(work, byte);
    } else if (!byte || state == IN_DOUBT) {
        if (state == IN_DOUBT || work->at >= FOLDED_SIZE - 1) {
            put_byte(work, 0xe2);
            put_byte(work, 0x80);
            put_byte(work, 0xa6);
        }
        put_byte(work, 0);
        return 1;
    } else if (state == IN_SQL) {
        taken = begin_next_token(work, byte, next);
    } else if (state == IN_NUMBER) {
        taken = (byte | 0x20) == 'e' && (next == '-' || next == '+') ? 2 : is_in_word(byte) || byte == '.';
        work->state = taken ? IN_NUMBER : IN_SQL;
    } else if (state == IN_STRING || state == IN_ESCAPED_STRING) {
        taken = continue_string(work, byte, next);
    } else if (state == IN_NAME) {
        put_byte(work, byte);
        work->state = byte == work->closer ? IN_SQL : IN_NAME;
    } else if (state == IN_TAG || state == IN_DOLLARS) {
        continue_dollars(work, byte);
    } else if (state == IN_LINE) {
        /* Servers also differ on whether a carriage return alone ends a comment. */
        work->state = byte == '\n' ? IN_SQL : byte == '\r' && next && next != '\n' ? IN_DOUBT : IN_LINE;
    } else if ((byte == '/' && next == '*') || (byte == '*' && next == '/')) {
        work->depth += byte == '/' ? 1 : -1;
        work->state = work->depth ? IN_COMMENT : IN_SQL;
        taken = 2;
    }
    work->at += taken;
    return 0;
}

#define FOLD_SQL(room, address) ({ \
    ((struct folding *)(room))->text[0] = 0; \
    FOLD(SQL, room, address); \
})
