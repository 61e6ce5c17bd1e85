/* Redis's protocol, RESP. A stream's `count` is how many items its message still has. */

enum { REDIS_AT_ITEM = 1, REDIS_IN_SIZE, REDIS_AFTER_SIZE, REDIS_IN_STRING, REDIS_IN_LINE, REDIS_AFTER_ITEM };
/* A reply's flags. A notice is what a subscriber gets unasked, and a receipt says that a subscription has changed. */
enum { REDIS_IS_ERROR = 1, REDIS_IS_NO_COMMAND = 2, REDIS_IS_PUSH = 4, REDIS_IS_NOTICE = 8, REDIS_IS_RECEIPT = 16 };
/* A request's note: it gets a receipt, or the server sends unasked after the reply. */
enum { REDIS_SUBSCRIBES = 1, REDIS_IS_LAST = 2 };
/* The flags of a line that is held: there is one, its first word is in capitals, and more lines have followed it. */
enum { REDIS_IS_HELD = 1, REDIS_IS_IN_CAPITALS = 2, REDIS_HAS_MORE_LINES = 4 };
enum { REDIS_LONGEST_COMMAND = 23, REDIS_ERROR_START = 20 };

struct redis {
    u64 command[3];
    /* For each direction: the type of the item under way, and how many of the message have begun. */
    u64 types[2], items[2];
    u64 is_subscribed;
    /* A connection's first inline command is held until what follows shows that this is Redis. */
    u64 held, held_size;
};
#define REDIS ((struct redis *)p.C->own)

static __always_inline int redis_look(struct work *W)
{
    u64 word = next_word(W);

    if (is_tls(W))
        return ENCRYPTED;
    if ((u8)word == '*')
        return available(W) < 2 || (u8)((word >> 8) - '1') < 9 ? BEGINS_REQUEST : UNDECIDED;
    /* Other protocols have lines of words too, so only a connection's first is tried. */
    return BEGINS_WITH(word, "PING\r\n") || (!W->other.turns && is_letter(word)) ? BEGINS_REQUEST : UNDECIDED;
}

/* Whether a word, in upper case, is the start of a command or a receipt about subscriptions. */
static __always_inline int redis_is_subscription(u64 word)
{
    if ((u8)word == 'P' || BEGINS_WITH(word, "SS") || BEGINS_WITH(word, "SUN"))
        word >>= 8;
    return BEGINS_WITH(word, "SUBSCRI") || BEGINS_WITH(word, "UNSUBSC");
}

/* Keep the command that the window begins with. */
static __always_inline void redis_keep_command(struct parser p, u64 length)
{
    int fits = length - 1 < REDIS_LONGEST_COMMAND;

    REDIS->command[0] = fits ? upper_case(first_bytes(next_word(p.W), length)) : WORD_OF("UNKNOWN");
    REDIS->command[1] = fits && length > 8 ? upper_case(first_bytes(word_at(p.W, p.W->at + 8), length - 8)) : 0;
    REDIS->command[2] = fits && length > 16 ? upper_case(first_bytes(word_at(p.W, p.W->at + 16), length - 16)) : 0;
}

static __always_inline int redis_begin(struct parser p, u64 size_note)
{
    u64 first = REDIS->command[0];
    int is_last = first == WORD_OF("MONITOR") || first == WORD_OF("SYNC") || first == WORD_OF("PSYNC");

    COPY(&p.W->values[REDIS_COMMAND], REDIS->command, sizeof(REDIS->command));
    if (redis_is_subscription(first))
        return begin_request(p, size_note | REDIS_SUBSCRIBES);
    return begin_request(p, size_note | (is_last ? REDIS_IS_LAST : 0));
}

/* Take the size that follows an item's type, and the end of its line. */
static __always_inline int redis_read_size(struct parser p)
{
    int outcome = p.S->state == REDIS_IN_SIZE ? read_digits(p, 10) : GO_ON;

    if (outcome != GO_ON)
        return outcome;
    p.S->state = REDIS_AFTER_SIZE;
    if (!MAY_BEGIN_WITH(p.W, "\r\n"))
        return MALFORMED;
    if (available(p.W) < 2)
        return NEEDS_MORE;
    p.W->at += 2;
    return GO_ON;
}

static __always_inline void redis_begin_size(struct parser p, u64 direction)
{
    REDIS->types[direction] = (u8)next_word(p.W);
    p.W->at++;
    p.S->number = 0;
    p.S->state = REDIS_IN_SIZE;
}

/* Whether the window begins with a short word in capitals. Other protocols' requests seldom have two such lines,
 * unless a load balancer has put its own before them. */
static __always_inline int redis_is_in_capitals(struct work *W)
{
    u64 word = next_word(W), count = count_capitals(word);

    return count >= 3 && count < 8 && (u8)(word >> 8 * count) <= ' ' && !BEGINS_WITH(word, "PROXY");
}

static __always_inline int redis_begin_held(struct parser p)
{
    int outcome = redis_begin(p, REDIS->held_size);

    REDIS->held = p.C->streams[ASKS].since = 0;
    return outcome;
}

/* Another line follows the one that is held. Unless both look like commands, all is passed over until the reply. */
static __always_inline int redis_judge_next_line(struct parser p)
{
    u64 word = next_word(p.W);

    /* An empty line ends a request of HTTP's, and the next also begins with capitals. */
    if ((u8)word <= ' ') {
        REDIS->held &= ~REDIS_IS_IN_CAPITALS;
        return pass_over(p, 1);
    }
    if (available(p.W) < 8 && count_capitals(word) >= available(p.W))
        return NEEDS_MORE;
    if ((u8)word == '*' || (REDIS->held & REDIS_IS_IN_CAPITALS && redis_is_in_capitals(p.W)))
        return redis_begin_held(p);
    REDIS->held |= REDIS_HAS_MORE_LINES;
    return pass_over(p, 1ULL << 62);
}

/* Take the first word of an inline command, which is a line of words. */
static __always_inline int redis_read_inline(struct parser p)
{
    struct work *W = p.W;
    u64 length = 0;

#pragma nounroll
    for (u64 turn = 0; turn < 3; turn++) {
        u64 more = count_before(bytes_below(word_at(W, W->at + length), ' ' + 1));

        ONCE(W->value) = length + more;
        length = ONCE(W->value);
        if (more < 8)
            break;
    }
    if (!is_letter(next_word(W)))
        return MALFORMED;
    if (length >= available(W) && available(W) <= REDIS_LONGEST_COMMAND)
        return NEEDS_MORE;
    redis_keep_command(p, length);
    p.S->flags = redis_is_in_capitals(W) ? REDIS_IS_IN_CAPITALS : 0;
    p.S->state = REDIS_IN_LINE;
    return GO_ON;
}

/* Take a string of a command. The first is its name, and the second may tell that replies will not follow. */
static __always_inline int redis_read_argument(struct parser p)
{
    u64 size = p.S->number, item = REDIS->items[ASKS], command = REDIS->command[0];

    if (item == 0 || (item == 1 && (command == WORD_OF("CLIENT") || command == WORD_OF("REPLCONF")))) {
        if (available(p.W) < lesser(size, REDIS_LONGEST_COMMAND))
            return NEEDS_MORE;
        u64 word = upper_case(first_bytes(next_word(p.W), size));

        if (item == 0)
            redis_keep_command(p, size);
        else if (word == WORD_OF("REPLY"))
            p.W->gap = GAP_UNPARSED;
        if (item == 1 && (word == WORD_OF("ACK") || word == WORD_OF("REPLY")))
            return leave_as(p, FOREIGN);
    }
    REDIS->items[ASKS] = item + 1;
    p.S->state = --p.S->count ? REDIS_AT_ITEM : REDIS_AFTER_ITEM;
    return pass_over(p, size + 2);
}

static __always_inline int redis_read_request(struct parser p)
{
    struct work *W = p.W;
    struct stream *S = p.S;
    int outcome;

    if (S->state == REDIS_IN_LINE) {
        if (!pass_byte(W, '\n'))
            return NEEDS_MORE;
        S->state = REDIS_AFTER_ITEM;
        if (!p.C->is_confirmed) {
            REDIS->held_size = size_as_note(p);
            REDIS->held = REDIS_IS_HELD | S->flags;
            S->state = BETWEEN_MESSAGES;
            return GO_ON;
        }
    }
    if (S->state == BETWEEN_MESSAGES || S->state == REDIS_AT_ITEM) {
        u8 type = next_word(W);

        if (!available(W))
            return NEEDS_MORE;
        if (S->state == BETWEEN_MESSAGES) {
            if (UNLIKELY(REDIS->held))
                return redis_judge_next_line(p);
            if (type == '\r' || type == '\n' || type == ' ')
                return pass_over(p, 1);
            begin_message(p);
            if (type != '*')
                return redis_read_inline(p);
        } else if (type != '$') {
            return MALFORMED;
        }
        redis_begin_size(p, ASKS);
    }
    if (S->state == REDIS_IN_SIZE || S->state == REDIS_AFTER_SIZE) {
        if ((outcome = redis_read_size(p)) != GO_ON)
            return outcome;
        S->state = REDIS_IN_STRING;
        if (REDIS->types[ASKS] == '*') {
            REDIS->items[ASKS] = 0;
            S->state = REDIS_AT_ITEM;
            /* The server ignores an empty array. */
            if (!(S->count = S->number))
                end_message(p);
            return GO_ON;
        }
    }
    outcome = S->state == REDIS_IN_STRING ? redis_read_argument(p) : GO_ON;
    if (outcome != GO_ON || S->skip || S->state != REDIS_AFTER_ITEM)
        return outcome;
    outcome = redis_begin(p, size_as_note(p));
    end_message(p);
    return outcome;
}

static __always_inline int redis_awaits_receipt(struct parser p)
{
    return queue_length(p.C) && note_of(p, p.C->ended) & REDIS_SUBSCRIBES;
}

/* Take the type of a reply's next item. */
static __always_inline int redis_read_type(struct parser p)
{
    struct work *W = p.W;
    struct stream *S = p.S;
    u64 word = next_word(W);
    u8 type = word, second = word >> 8;

    if (available(W) < 2)
        return NEEDS_MORE;
    if (!REDIS->items[ANSWERS]) {
        if (type == '-' && MAY_BEGIN_WITH(W, "-ERR unk") && available(W) < REDIS_ERROR_START) {
            if (!has_whole_line(W))
                return NEEDS_MORE;
        } else if (word == WORD_OF("-ERR unk") && word_at(W, W->at + 8) == WORD_OF("nown com") && available(W) >= 16) {
            S->flags |= REDIS_IS_NO_COMMAND;
        }
        S->flags |= type == '-' || type == '!' ? REDIS_IS_ERROR : type == '>' ? REDIS_IS_PUSH : 0;
    }
    REDIS->items[ANSWERS]++;
    if (type == ':' && S->flags & REDIS_IS_RECEIPT)
        REDIS->is_subscribed = second != '0';
    S->state = REDIS_IN_LINE;
    if (IS_ONE_OF(type, "+-:_#,("))
        return GO_ON;
    if (!IS_ONE_OF(type, "$*%~>=!|"))
        return MALFORMED;
    /* A size of -1 stands for nothing. */
    if (second != '-')
        redis_begin_size(p, ANSWERS);
    return second == '-' || is_digit(second) ? GO_ON : MALFORMED;
}

/* Take a string of a reply. The first in an array tells a subscriber what the array is. */
static __always_inline int redis_read_string(struct parser p)
{
    struct stream *S = p.S;

    if (REDIS->items[ANSWERS] == 2 && S->count - 3 < 2 && S->number - 7 < 6) {
        if (available(p.W) < 8)
            return NEEDS_MORE;
        u64 word = upper_case(next_word(p.W));
        int may_be_unasked = S->flags & REDIS_IS_PUSH || REDIS->is_subscribed || !queue_length(p.C);

        if (redis_is_subscription(word) && (may_be_unasked || redis_awaits_receipt(p))) {
            S->flags |= REDIS_IS_RECEIPT;
        } else if ((word == WORD_OF("MESSAGE\r") || word >> 8 == WORD_OF("MESSAGE")) && may_be_unasked) {
            S->flags |= REDIS_IS_NOTICE;
            REDIS->is_subscribed = 1;
        }
    }
    S->state = REDIS_AFTER_ITEM;
    return pass_over(p, S->number + 2);
}

/* A command for several channels ends at its first receipt. */
static __always_inline int redis_end_reply(struct parser p)
{
    u64 flags = p.S->flags;

    if (UNLIKELY(flags & (REDIS_IS_PUSH | REDIS_IS_NOTICE | REDIS_IS_RECEIPT))) {
        /* In version 3 all that comes unasked is a push, so no array need be doubted. */
        if (flags & REDIS_IS_PUSH)
            REDIS->is_subscribed = 0;
        if (!(flags & REDIS_IS_RECEIPT) || !redis_awaits_receipt(p)) {
            end_message(p);
            return GO_ON;
        }
    } else if (UNLIKELY(REDIS->is_subscribed && REDIS->items[ANSWERS] == 1 && !flags)) {
        /* A subscriber gets only arrays and errors, but for the reply to RESET. */
        REDIS->is_subscribed = 0;
    }
    if (!queue_length(p.C))
        return MALFORMED;
    p.W->values[REDIS_RESULT] = flags & REDIS_IS_ERROR;
    p.W->values[REDIS_IS_UNKNOWN] = (flags & REDIS_IS_NO_COMMAND) != 0;
    return end_request(p) & REDIS_IS_LAST && !(flags & REDIS_IS_ERROR) ? leave_as(p, FOREIGN) : GO_ON;
}

static __always_inline int redis_read_response(struct parser p)
{
    struct stream *S = p.S;
    int outcome;

    if (S->state == BETWEEN_MESSAGES) {
        u8 type = next_word(p.W);

        if (!available(p.W))
            return NEEDS_MORE;
        if (UNLIKELY(REDIS->held)) {
            if (!IS_ONE_OF(type, "+-$:*%"))
                return MALFORMED;
            if (!(REDIS->held & REDIS_HAS_MORE_LINES))
                return redis_begin_held(p);
            p.W->gap = GAP_UNPARSED;
            return leave_as(p, FOREIGN);
        }
        if (type == '\n')
            return pass_over(p, 1);
        begin_message(p);
        S->count = 1;
        S->flags = REDIS->items[ANSWERS] = 0;
        S->state = REDIS_AT_ITEM;
    }
    if (S->state == REDIS_AT_ITEM && (outcome = redis_read_type(p)) != GO_ON)
        return outcome;
    if (S->state == REDIS_IN_LINE) {
        if (!pass_byte(p.W, '\n'))
            return NEEDS_MORE;
        S->state = REDIS_AFTER_ITEM;
    }
    if (S->state == REDIS_IN_SIZE || S->state == REDIS_AFTER_SIZE) {
        u64 type = REDIS->types[ANSWERS];

        if ((outcome = redis_read_size(p)) != GO_ON)
            return outcome;
        S->state = REDIS_AFTER_ITEM;
        /* A map has pairs. So have attributes, and the item that they describe is still to come. */
        if (IS_ONE_OF(type, "$=!"))
            S->state = REDIS_IN_STRING;
        else
            S->count += type == '%' ? 2 * S->number : type == '|' ? 2 * S->number + 1 : S->number;
    }
    if (S->state == REDIS_IN_STRING && ((outcome = redis_read_string(p)) != GO_ON || S->skip))
        return outcome;
    S->state = REDIS_AT_ITEM;
    return --S->count ? GO_ON : redis_end_reply(p);
}

static __always_inline int redis_read(struct parser p)
{
    return p.W->is_asking ? redis_read_request(p) : redis_read_response(p);
}

static __always_inline void redis_close(struct parser p, int has_seen_all)
{
}
