/* PostgreSQL's protocol. A request is a Query, or an Execute with the messages that lead up to it.
 *
 * A Sync has an entry of its own in the queue. The Execute before it ends only at its ReadyForQuery, since the commit
 * comes in between, and may fail. A stream's `count` is where its message ends, and `flags` is the type. */

enum {
    POSTGRES_IN_PORTAL = 1, POSTGRES_IN_NAME, POSTGRES_BEFORE_WORD, POSTGRES_IN_LINE_COMMENT, POSTGRES_IN_COMMENT,
    POSTGRES_IN_TEXT, POSTGRES_AT_TAG, POSTGRES_AT_FIELD, POSTGRES_IN_FIELD, POSTGRES_AFTER_MESSAGE,
};
/* A note has one of these, and above it the number of the statement's first word. The last is a Sync that follows
 * a Parse with no Execute. That is a request only if it fails. */
enum { POSTGRES_EXECUTE, POSTGRES_QUERY, POSTGRES_SYNC, POSTGRES_PREPARE, POSTGRES_KINDS };
enum { POSTGRES_HEADER_SIZE = 5, POSTGRES_LONGEST_STARTUP = 10000, POSTGRES_NO_NAME = 1, POSTGRES_PORT = 5432 };
enum { POSTGRES_ASKS_FOR_TLS = 80877103, POSTGRES_ASKS_FOR_GSS = 80877104, POSTGRES_VERSION = 3 };

struct postgres {
    /* Hashes of names: the statement whose text the connection has, and the portal and statement of the last Bind. */
    u64 parsed, portal, bound;
    /* When the Parse began that no Execute or Sync has followed yet. */
    u64 parsed_since;
    /* The server's next byte says whether it will encrypt. */
    u64 awaits_choice;
    /* What has come for the first request in the queue. */
    u64 tag, sqlstate, is_complete;
    /* The server has ignored a Sync, as it does during COPY. */
    u64 has_ignored_sync;
    /* During COPY FROM STDIN, one more than the client has sent since the server asked for that. */
    u64 copied;
    /* How often all prepared statements have been forgotten, since a name may have come to mean another. */
    u64 generation;
};
#define POSTGRES ((struct postgres *)p.C->own)

/* An entry in the map STATEMENTS, as it lies in a struct connection. */
struct postgres_statement {
    u64 kind;
    char text[];
};

static __always_inline u64 postgres_length(u64 word)
{
    return __builtin_bswap32(word >> 8);
}

static __always_inline int postgres_look(struct work *W)
{
    u64 word = next_word(W);
    u8 type = word, high_byte = word >> 8;

    /* Unless it is older than the probe, an encrypted connection has asked for that first, or has the usual port. */
    if (is_tls_data(W) ? !W->other.turns : is_tls_hello(W) && port_of_server(&W->other.ends) == POSTGRES_PORT)
        return ENCRYPTED;
    if (is_tls_hello(W))
        return FOREIGN;
    if (!type)
        return MAY_BEGIN_WITH(W, "\0\0") && !W->other.turns ? BEGINS_REQUEST : UNDECIDED;
    return IS_ONE_OF(type, "QPBC") && (available(W) < 2 || !high_byte) ? BEGINS_REQUEST : UNDECIDED;
}

/* The number of the word with which the window begins. */
static __always_inline u64 postgres_command(struct work *W)
{
    u64 word = upper_case(next_word(W));

    word = first_bytes(word, count_capitals(word));
    ONCE(W->value) = POSTGRES_NUMBER_OF(word);
    return ONCE(W->value);
}

/* Whether the window has the next `count` bytes of the message, or all that it still has. */
static __always_inline int postgres_has(struct parser p, u64 count)
{
    return available(p.W) >= lesser(count, p.S->count - position(p.W));
}

static __always_inline int postgres_pass_rest(struct parser p)
{
    p.S->state = POSTGRES_AFTER_MESSAGE;
    return pass_on_to(p, p.S->count);
}

/* Take a message's type and length. */
static __always_inline int postgres_read_header(struct parser p)
{
    u64 word = next_word(p.W), length = postgres_length(word);

    if (available(p.W) < POSTGRES_HEADER_SIZE)
        return NEEDS_MORE;
    if (length < 4 || length >> 30 || (u8)((u8)word - '1') > 'z' - '1')
        return MALFORMED;
    p.S->flags = (u8)word;
    p.S->count = position(p.W) + 1 + length;
    p.W->at += POSTGRES_HEADER_SIZE;
    return GO_ON;
}

/* Take one of the messages without a type, with which a connection begins. */
static __always_inline int postgres_read_startup(struct parser p)
{
    u64 word = next_word(p.W), length = __builtin_bswap32(word), code = __builtin_bswap32(word >> 32);

    if (available(p.W) < 8)
        return NEEDS_MORE;
    if (length == 8 && (code == POSTGRES_ASKS_FOR_TLS || code == POSTGRES_ASKS_FOR_GSS)) {
        POSTGRES->awaits_choice = 1;
    } else if (length > 8 && length <= POSTGRES_LONGEST_STARTUP && code >> 16 == POSTGRES_VERSION && (u16)code < 16) {
        enqueue(p, POSTGRES_SYNC);
    } else {
        return MALFORMED;
    }
    return pass_over(p, length);
}

/* Add a name's next bytes to the hash in `number`, one at a time. It gives whether the name has ended. */
static __always_inline int postgres_read_name(struct parser p)
{
#pragma nounroll
    for (u64 turn = 0; turn < 16 && available(p.W); turn++) {
        u8 byte = *in_window(p.W, p.W->at++);

        if (!byte)
            return 1;
        ONCE(p.S->number) = HASH_WITH_BYTE(p.S->number, byte);
    }
    return 0;
}

/* Take the rest of a statement, as far as the probe can read it. */
static __always_inline int postgres_read_text(struct parser p)
{
    if (p.keeps & KEEPS_TEXT) {
        u64 start = p.W->at, has_ended = pass_until(p.W, 0, 0);

        add_passed_to_text(p, start);
        if (!has_ended && p.C->text_length <= SEARCHED_SIZE)
            return FAILED(p.S->count - position(p.W) - 1) ? MALFORMED : NEEDS_MORE;
        finish_text(p);
    }
    return postgres_pass_rest(p);
}

/* Take a step towards a statement's first word. Comments and brackets may come before that. */
static __always_inline int postgres_read_statement(struct parser p)
{
    struct work *W = p.W;
    struct stream *S = p.S;
    u64 word = next_word(W), count = 1;
    u8 byte = word;

    if (S->state == POSTGRES_IN_TEXT)
        return postgres_read_text(p);
    if (!available(W) || !postgres_has(p, 8))
        return NEEDS_MORE;
    if (S->state == POSTGRES_IN_LINE_COMMENT && byte) {
        S->state = byte == '\n' || byte == '\r' ? POSTGRES_BEFORE_WORD : S->state;
    } else if (S->state == POSTGRES_IN_COMMENT && byte) {
        count += BEGINS_WITH(word, "*/");
        S->state = count == 2 ? POSTGRES_BEFORE_WORD : S->state;
    } else if (BEGINS_WITH(word, "--") || BEGINS_WITH(word, "/*")) {
        count = 2;
        S->state = byte == '-' ? POSTGRES_IN_LINE_COMMENT : POSTGRES_IN_COMMENT;
    } else if (!byte || (byte > ' ' && byte != '(' && byte != ';')) {
        p.C->kind = postgres_command(W);
        S->state = POSTGRES_IN_TEXT;
        return p.keeps & KEEPS_TEXT ? GO_ON : postgres_read_text(p);
    }
    add_to_text(p, word, count);
    W->at += count;
    return FAILED(S->count - position(W) - 1) ? MALFORMED : GO_ON;
}

/* The note for a statement that has been prepared under this name. If that was before the probe, it has no text. */
static __always_inline u64 postgres_recall(struct parser p, u64 name)
{
    struct postgres_statement *statement = (void *)&p.C->kind;

    if (name != POSTGRES->parsed || !name) {
        p.W->key[0] = p.C->id + POSTGRES->generation;
        p.W->key[1] = name;
        statement = map_lookup(MAP(STATEMENTS_MAP), p.W->key);
    }
    p.W->values[REQUEST_TEXT] = statement && p.keeps & KEEPS_TEXT ? PLAIN(statement->text) : 0;
    ONCE(p.W->value) = statement ? statement->kind * POSTGRES_KINDS : 0;
    return ONCE(p.W->value);
}

/* A client's message has ended. */
static __always_inline int postgres_after_request(struct parser p)
{
    struct stream *S = p.S;
    u64 type = S->flags, note;

    S->state = BETWEEN_MESSAGES;
    if (type == 'P') {
        POSTGRES->parsed_since = S->since;
        p.W->key[0] = p.C->id + POSTGRES->generation;
        p.W->key[1] = POSTGRES->parsed;
        if (POSTGRES->parsed != POSTGRES_NO_NAME)
            map_update(MAP(STATEMENTS_MAP), p.W->key, &p.C->kind, 0);
    }
    /* After a Flush, the client may take its time before it goes on. */
    if (type == 'H')
        S->since = 0;
    if (type == 'Q' || type == 'F') {
        /* On an older connection, only the right length shows that this is PostgreSQL. */
        if (!p.C->is_confirmed && !p.C->begun && available(p.W) && !IS_ONE_OF((u8)next_word(p.W), "QPBX"))
            return MALFORMED;
        note = POSTGRES_QUERY + p.C->kind * POSTGRES_KINDS;
        p.W->values[REQUEST_TEXT] = type == 'Q' && p.keeps & KEEPS_TEXT ? PLAIN(p.C->text) : 0;
    } else if (type == 'E' || (type == 'S' && POSTGRES->parsed_since)) {
        u64 name = type == 'S' ? POSTGRES->parsed : S->number == POSTGRES->portal ? POSTGRES->bound : 0;

        note = postgres_recall(p, name) + (type == 'S' ? POSTGRES_PREPARE : POSTGRES_EXECUTE);
        S->since = type == 'S' ? POSTGRES->parsed_since : S->since;
    } else if (type == 'S') {
        S->since = 0;
        return enqueue(p, POSTGRES_SYNC);
    } else {
        return GO_ON;
    }
    int outcome = begin_request(p, note | size_as_note(p));

    POSTGRES->parsed_since = 0;
    end_message(p);
    return outcome;
}

static __always_inline int postgres_read_request(struct parser p)
{
    struct stream *S = p.S;
    int outcome;

    if (S->state == BETWEEN_MESSAGES) {
        u8 type = next_word(p.W);

        if (!available(p.W))
            return NEEDS_MORE;
        if (!type)
            return p.C->begun ? MALFORMED : postgres_read_startup(p);
        /* All but the data of COPY, passwords, and the farewell. */
        if (IS_ONE_OF(type, "QPBEDCSHF"))
            begin_message(p);
        else if (!IS_ONE_OF(type, "dcfpX"))
            return MALFORMED;
        if ((outcome = postgres_read_header(p)) != GO_ON)
            return outcome;
        if (POSTGRES->copied && IS_ONE_OF(type, "dcf"))
            POSTGRES->copied += POSTGRES_HEADER_SIZE + S->count - position(p.W);
        S->number = POSTGRES_NO_NAME;
        if (IS_ONE_OF(type, "QPF"))
            p.C->text_length = p.C->kind = POSTGRES->parsed = 0;
        S->state = type == 'Q' ? POSTGRES_BEFORE_WORD : type == 'P' ? POSTGRES_IN_NAME : POSTGRES_IN_PORTAL;
        if (!IS_ONE_OF(type, "QPBE"))
            return postgres_pass_rest(p);
    }
    if (S->state == POSTGRES_IN_PORTAL || S->state == POSTGRES_IN_NAME) {
        if (!postgres_read_name(p))
            return available(p.W) ? GO_ON : NEEDS_MORE;
        if (S->flags == 'B' && S->state == POSTGRES_IN_PORTAL) {
            POSTGRES->portal = S->number;
            S->number = POSTGRES_NO_NAME;
            S->state = POSTGRES_IN_NAME;
            return GO_ON;
        }
        if (S->flags == 'B')
            POSTGRES->bound = S->number;
        if (S->flags != 'P')
            return postgres_pass_rest(p);
        POSTGRES->parsed = S->number;
        S->state = POSTGRES_BEFORE_WORD;
    }
    return S->state == POSTGRES_AFTER_MESSAGE ? postgres_after_request(p) : postgres_read_statement(p);
}

/* The kind of an entry of the queue, counted from its start. It is POSTGRES_KINDS if there is none. */
static __always_inline u64 postgres_kind_at(struct parser p, u64 place)
{
    ONCE(p.W->value) = place < queue_length(p.C) ? note_of(p, p.C->ended + place) % POSTGRES_KINDS : POSTGRES_KINDS;
    return ONCE(p.W->value);
}

/* The command is that of the server's tag. A statement that has failed has none, so there it is its first word. */
static __always_inline void postgres_end(struct parser p)
{
    u64 first_word = (u8)end_request(p) / POSTGRES_KINDS;

    p.W->values[POSTGRES_COMMAND] = POSTGRES->tag ?: first_word;
    p.W->values[POSTGRES_SQLSTATE] = POSTGRES->sqlstate ?: WORD_OF("00000");
    if (POSTGRES->copied)
        p.W->values[REQUEST_REQUEST_BYTES] += POSTGRES->copied - 1;
    POSTGRES->tag = POSTGRES->sqlstate = POSTGRES->is_complete = POSTGRES->copied = 0;
}

/* A ReadyForQuery ends all up to the next Sync or Query, one entry in each step. */
static __always_inline int postgres_after_ready(struct parser p, u64 kind, u64 next_kind)
{
    if (kind == POSTGRES_KINDS)
        return MALFORMED;
    if (kind == POSTGRES_SYNC || (kind == POSTGRES_PREPARE && !POSTGRES->sqlstate)) {
        drop_request(p, NO_REQUEST);
        POSTGRES->tag = POSTGRES->sqlstate = POSTGRES->is_complete = 0;
        end_message(p);
        if (kind == POSTGRES_SYNC)
            p.W->action = NO_ACTION;
        if (kind == POSTGRES_SYNC && POSTGRES->has_ignored_sync && next_kind == POSTGRES_SYNC)
            p.S->state = POSTGRES_AFTER_MESSAGE;
        POSTGRES->has_ignored_sync = 0;
        return GO_ON;
    }
    /* The server skips what follows an error. */
    if (kind == POSTGRES_EXECUTE && !POSTGRES->is_complete)
        drop_request(p, UNANSWERED);
    else
        postgres_end(p);
    if (kind == POSTGRES_EXECUTE) {
        p.W->values[REQUEST_REQUEST_BYTES] += POSTGRES_HEADER_SIZE;
        p.S->state = POSTGRES_AFTER_MESSAGE;
    }
    return GO_ON;
}

/* A server's message has ended. */
static __always_inline int postgres_after_response(struct parser p)
{
    u64 type = p.S->flags;

    if (!IS_ONE_OF(type, "ZCEIsGW")) {
        p.S->state = BETWEEN_MESSAGES;
        /* A notification may come at any time. */
        if (!queue_length(p.C))
            end_message(p);
        return GO_ON;
    }
    u64 kind = postgres_kind_at(p, 0), next_kind = postgres_kind_at(p, 1);

    if (type == 'Z')
        return postgres_after_ready(p, kind, next_kind);
    p.S->state = BETWEEN_MESSAGES;
    if (type == 'G') {
        POSTGRES->has_ignored_sync = kind == POSTGRES_EXECUTE && next_kind == POSTGRES_SYNC;
        POSTGRES->copied = POSTGRES->copied ?: 1;
    } else if (type == 'W' || (kind == POSTGRES_EXECUTE && next_kind != POSTGRES_SYNC)) {
        if (kind != POSTGRES_KINDS)
            postgres_end(p);
        /* From here on it is replication. */
        if (type == 'W')
            return leave_as(p, FOREIGN);
    } else {
        POSTGRES->is_complete = 1;
    }
    return GO_ON;
}

static __always_inline int postgres_read_response(struct parser p)
{
    struct work *W = p.W;
    struct stream *S = p.S;
    int outcome;

    if (S->state == BETWEEN_MESSAGES) {
        if (!available(W))
            return NEEDS_MORE;
        if (UNLIKELY(POSTGRES->awaits_choice)) {
            POSTGRES->awaits_choice = 0;
            return (u8)next_word(W) == 'N' ? pass_over(p, 1) : leave_as(p, ENCRYPTED);
        }
        if (!p.C->begun && !POSTGRES->parsed_since)
            return MALFORMED;
        begin_message(p);
        if ((outcome = postgres_read_header(p)) != GO_ON)
            return outcome;
        S->state = S->flags == 'C' ? POSTGRES_AT_TAG : POSTGRES_AT_FIELD;
        if (S->flags != 'C' && S->flags != 'E' && (postgres_pass_rest(p) != GO_ON || S->skip))
            return GO_ON;
    }
    if (S->state == POSTGRES_IN_FIELD) {
        if (!pass_byte(W, 0))
            return NEEDS_MORE;
        S->state = POSTGRES_AT_FIELD;
    }
    if (S->state == POSTGRES_AFTER_MESSAGE)
        return postgres_after_response(p);
    if (FAILED(S->count - position(W) - 1))
        return MALFORMED;
    if (!postgres_has(p, 8))
        return NEEDS_MORE;
    u64 word = next_word(W);

    /* SQL has given a name to a statement, or a Parse has failed to, since that name was taken. */
    if (S->state == POSTGRES_AT_TAG ? word == WORD_OF("PREPARE") : BEGINS_WITH(word, "C42P05")) {
        POSTGRES->generation++;
        POSTGRES->parsed = 0;
    }
    if (S->state == POSTGRES_AT_TAG) {
        POSTGRES->tag = POSTGRES->tag ?: postgres_command(W);
    } else if ((u8)word == 'C') {
        POSTGRES->sqlstate = first_bytes(word >> 8, 5);
    } else if ((u8)word) {
        S->state = POSTGRES_IN_FIELD;
        return GO_ON;
    }
    return postgres_pass_rest(p);
}

static __always_inline int postgres_read(struct parser p)
{
    return p.W->is_asking ? postgres_read_request(p) : postgres_read_response(p);
}

/* After a fatal error, the server closes the connection and sends no ReadyForQuery. */
static __always_inline void postgres_close(struct parser p, int has_seen_all)
{
    if (POSTGRES->sqlstate)
        postgres_end(p);
}
