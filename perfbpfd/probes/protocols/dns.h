/* DNS, by RFC 1035. A query's key is made of its id and its question, since two that wait may have the same id.
 * A stream's `count` is the position at which its message ends. */

enum { DNS_AT_HEADER = 1, DNS_AT_LABEL, DNS_AFTER_MESSAGE };
enum { DNS_HEADER_SIZE = 12, DNS_LONGEST_LABEL = 63, DNS_LONGEST_NAME = 255, DNS_TLS_PORT = 853 };
enum { DNS_IS_REPLY = 0x8000, DNS_CODE_BITS = 0xf, DNS_RESERVED_BIT = 0x40, DNS_NOTIFY = 4, DNS_UPDATE = 5 };
#define dns_IN_DATAGRAM DNS_AT_HEADER

struct dns {
    /* For each direction: the hash of the question so far. */
    u64 questions[2];
};
#define DNS ((struct dns *)p.C->own)

static __always_inline u64 dns_number(u64 word, int place)
{
    return __builtin_bswap16(word >> 16 * place);
}

/* Whether these may be the id, the flags, and the counts of questions and answers of a message. */
static __always_inline int dns_may_be_header(u64 word)
{
    u64 flags = dns_number(word, 1), operation = flags >> 11 & 0xf;

    if (flags & DNS_RESERVED_BIT || (operation && operation != DNS_NOTIFY && operation != DNS_UPDATE))
        return 0;
    if (flags & DNS_IS_REPLY)
        return dns_number(word, 2) == 1 || (!dns_number(word, 2) && flags & DNS_CODE_BITS);
    return dns_number(word, 2) == 1 && !(flags & DNS_CODE_BITS) && (operation || !dns_number(word, 3));
}

static __always_inline int dns_classify(struct work *W)
{
    u64 word = next_word(W);

    if (available(W) < 8 || available(W) + W->left < DNS_HEADER_SIZE || !dns_may_be_header(word))
        return -1;
    return dns_number(word, 1) & DNS_IS_REPLY ? ANSWERS : ASKS;
}

/* Over TCP, each message has its length before it. */
static __always_inline int dns_look(struct work *W)
{
    if (is_tls(W))
        return port_of_server(&W->other.ends) == DNS_TLS_PORT ? ENCRYPTED : FOREIGN;
    if (available(W) >= 10)
        return dns_may_be_header(word_at(W, W->at + 2)) ? BEGINS_REQUEST : UNDECIDED;
    return (u8)next_word(W) < 2 ? BEGINS_REQUEST : UNDECIDED;
}

/* The id is in a key's lowest bits, so that it can be told from those alone. */
static __always_inline u64 dns_key(struct parser p, int direction)
{
    return p.C->id + p.S->number + (DNS->questions[direction] >> 32 << 16);
}

/* Some errors come without the question. Such a reply is for one of the socket's latest queries. */
static __always_inline void dns_recall_question(struct parser p)
{
#pragma unroll
    for (u64 turn = 0; turn < NOTES_AT_HAND; turn++) {
        u64 rest = *note_at_hand(p.C, p.C->begun + turn) - p.C->id - p.S->number;

        if (!(rest & 0xffff00000000ffff))
            ONCE(DNS->questions[ANSWERS]) = rest << 16;
        FINISH(p.C);
    }
}

/* Take the length and the header. The id goes into the stream's `number`, and the flags into its `flags`. */
static __always_inline int dns_read_header(struct parser p, int direction)
{
    struct work *W = p.W;

    if (p.S->state == BETWEEN_MESSAGES) {
        if (available(W))
            begin_message(p);
        if (available(W) < 2)
            return NEEDS_MORE;
        p.S->count = position(W) + 2 + dns_number(next_word(W), 0);
        p.S->state = DNS_AT_HEADER;
        W->at += 2;
    }
    if (available(W) < DNS_HEADER_SIZE)
        return NEEDS_MORE;
    u64 word = next_word(W);

    p.S->number = dns_number(word, 0);
    p.S->flags = dns_number(word, 1);
    p.S->state = DNS_AT_LABEL;
    W->at += DNS_HEADER_SIZE;
    DNS->questions[direction] = 0;
    if (direction == ASKS) {
        p.C->text_length = 0;
        return !(p.S->flags & DNS_IS_REPLY) && dns_may_be_header(word) ? GO_ON : MALFORMED;
    }
    if (!(p.S->flags & DNS_IS_REPLY))
        return MALFORMED;
    if (LIKELY(dns_number(word, 2)))
        return GO_ON;
    dns_recall_question(p);
    p.S->state = DNS_AFTER_MESSAGE;
    return pass_on_to(p, p.S->count);
}

/* Add a label to the name, in lower case. A byte that would end or split it becomes a question mark. */
static __always_inline void dns_keep_label(struct parser p, u64 length)
{
    if (p.C->text_length)
        add_to_text(p, '.', 1);
    u64 *to = (u64 *)end_of_text(p.C), *from = (u64 *)(in_window(p.W, p.W->at) + 1);

    p.C->text_length += length;
#pragma nounroll
    for (u64 turn = 0; turn <= DNS_LONGEST_LABEL / 8 && 8 * turn < length; turn++) {
        u64 word = from[turn], unfit = ((bytes_between(word, 0, 0) | bytes_between(word, '.', '.')) >> 7) * 0xff;

        word = (word & ~unfit) | (EACH_BYTE('?') & unfit);
        to[turn] = word | bytes_between(word, 'A', 'Z') >> 2;
    }
}

/* Add a label to a hash, whatever its case. Its first and last 8 bytes stand for it. */
static __always_inline void dns_hash_label(struct work *W, u64 *hash, u64 length)
{
    u64 first = first_bytes(word_at(W, W->at + 1), length), last = length > 8 ? word_at(W, W->at + length - 7) : 0;

    *hash = HASH_WITH_BYTE(HASH_WITH_BYTE(*hash ^ *hash >> 32, first | EACH_BYTE(0x20)), last | EACH_BYTE(0x20));
}

/* Take a label of the question. The empty one is followed by the type and the class. */
static __always_inline int dns_read_label(struct parser p, int direction)
{
    struct work *W = p.W;
    u64 word = next_word(W), length = (u8)word, *hash = &DNS->questions[direction];

    if (!available(W))
        return NEEDS_MORE;
    if (length > DNS_LONGEST_LABEL || message_size(p) > 2 + DNS_HEADER_SIZE + DNS_LONGEST_NAME)
        return MALFORMED;
    if (available(W) < 1 + (length ?: 4))
        return NEEDS_MORE;
    if (length) {
        dns_hash_label(W, hash, length);
        if (direction == ASKS && p.keeps & KEEPS_TEXT)
            dns_keep_label(p, length);
        W->at += 1 + length;
        return GO_ON;
    }
    u64 type = dns_number(word >> 8, 0), class = dns_number(word >> 8, 1);

    MIX(*hash, type);
    W->values[DNS_TYPE] = type;
    W->at += 5;
    p.S->state = DNS_AFTER_MESSAGE;
    return !class || class > 255 ? MALFORMED : pass_on_to(p, p.S->count);
}

/* Take a step through a message. A query is saved as soon as its question has come. */
static __always_inline int dns_read_request(struct parser p)
{
    struct stream *S = p.S;
    int outcome;

    if (S->state == DNS_AFTER_MESSAGE) {
        end_message(p);
        return GO_ON;
    }
    if (S->state != DNS_AT_LABEL && (outcome = dns_read_header(p, ASKS)) != GO_ON)
        return outcome;
    if ((outcome = dns_read_label(p, ASKS)) != GO_ON || S->state != DNS_AFTER_MESSAGE)
        return outcome;
    if (!p.C->text_length)
        add_to_text(p, '.', 1);
    finish_text(p);
    p.W->values[REQUEST_REQUEST_BYTES] = S->count - S->mark;
    begin_with_key(p, dns_key(p, ASKS), S->since);
    remember_key(p.C, dns_key(p, ASKS));
    if (!S->skip)
        end_message(p);
    return GO_ON;
}

static __always_inline int dns_read_response(struct parser p)
{
    struct stream *S = p.S;
    int outcome;

    if (!p.C->is_confirmed)
        return MALFORMED;
    if (S->state < DNS_AT_LABEL && (outcome = dns_read_header(p, ANSWERS)) != GO_ON)
        return outcome;
    if (S->state == DNS_AT_LABEL && (outcome = dns_read_label(p, ANSWERS)) != GO_ON)
        return outcome;
    if (S->state != DNS_AFTER_MESSAGE || S->skip)
        return GO_ON;
    p.W->values[DNS_RCODE] = S->flags & DNS_CODE_BITS;
    p.W->values[REQUEST_RESPONSE_BYTES] = message_size(p);
    p.W->values[REQUEST_KEY] = dns_key(p, ANSWERS);
    p.W->action = END_REQUEST;
    end_message(p);
    return GO_ON;
}

static __always_inline int dns_read(struct parser p)
{
    return p.W->is_asking ? dns_read_request(p) : dns_read_response(p);
}

static __always_inline void dns_close(struct parser p, int has_seen_all)
{
}
