/* What the protocols' parsers are made of. probes/protocols/base.py says what each of them has to supply.
 *
 * A long loop must have only one way through its body. In a loop the verifier seldom notes where it has been, so with
 * two ways its work doubles at each turn. */

/* How a step of a parser ends. After NEEDS_MORE, at most CARRY bytes may be left in the window. */
enum outcome { GO_ON, NEEDS_MORE, MALFORMED };
/* Some senders pad a size with zeros. */
enum { MOST_DIGITS = 24 };

/* Eight bytes at a time. A set of bytes is a word in which each member has its top bit. */

#define EACH_BYTE(byte) (0x0101010101010101ULL * (u8)(byte))
/* The first 8 bytes of a string, as they lie in a word. */
#define BYTE_OF(text, i) ((i) < sizeof(text) - 1 ? (u64)(u8)(text)[(i) % sizeof(text)] << 8 * (i) : 0)
#define WORD_OF(text) (BYTE_OF(text, 0) | BYTE_OF(text, 1) | BYTE_OF(text, 2) | BYTE_OF(text, 3) \
                       | BYTE_OF(text, 4) | BYTE_OF(text, 5) | BYTE_OF(text, 6) | BYTE_OF(text, 7))
#define BEGINS_WITH(word, text) (first_bytes(word, sizeof(text) - 1) == WORD_OF(text))

/* Whether a byte is among the first 9 of a string. */
#define IS_BYTE(byte, text, i) ((i) < sizeof(text) - 1 && (byte) == (u8)(text)[(i) % sizeof(text)])
#define IS_ONE_OF(byte, text) \
    (IS_BYTE(byte, text, 0) || IS_BYTE(byte, text, 1) || IS_BYTE(byte, text, 2) || IS_BYTE(byte, text, 3) \
     || IS_BYTE(byte, text, 4) || IS_BYTE(byte, text, 5) || IS_BYTE(byte, text, 6) || IS_BYTE(byte, text, 7) \
     || IS_BYTE(byte, text, 8))

static __always_inline u64 lesser(u64 one, u64 other)
{
    return one < other ? one : other;
}

static __always_inline u64 first_bytes(u64 word, u64 count)
{
    return count >= 8 ? word : word & ((1ULL << 8 * count) - 1);
}

/* Of these two sets, only the first member is sure to be right. */
static __always_inline u64 bytes_below(u64 word, u8 limit)
{
    return (word - EACH_BYTE(limit)) & ~word & EACH_BYTE(0x80);
}

static __always_inline u64 bytes_equal(u64 word, u8 byte)
{
    return bytes_below(word ^ EACH_BYTE(byte), 1);
}

static __always_inline u64 bytes_between(u64 word, u8 lowest, u8 highest)
{
    u64 ascii = word & EACH_BYTE(0x7f);

    return (ascii + EACH_BYTE(0x80 - lowest)) & ~(ascii + EACH_BYTE(0x7f - highest)) & ~word & EACH_BYTE(0x80);
}

/* The position of the first member of a set that has one. The product has it in its top byte. */
static __always_inline u64 first_of(u64 bytes)
{
    return ((bytes & -bytes) >> 7) * 0x0001020304050607ULL >> 56;
}

/* How many bytes come before the set's first member. That is 8 if it has none. */
static __always_inline u64 count_before(u64 bytes)
{
    return bytes ? first_of(bytes) : 8;
}

static __always_inline u64 count_capitals(u64 word)
{
    return count_before(bytes_between(word, 'A', 'Z') ^ EACH_BYTE(0x80));
}

static __always_inline u64 upper_case(u64 word)
{
    return word ^ bytes_between(word, 'a', 'z') >> 2;
}

/* The window. Whatever lies beyond its end is left from earlier calls. */

static __always_inline u8 *in_window(struct work *W, u64 index)
{
    OPAQUE(index);
    return W->window + (index & (WINDOW_INDICES - 1));
}

static __always_inline u64 word_at(struct work *W, u64 index)
{
    return *(u64 *)in_window(W, index);
}

static __always_inline u64 next_word(struct work *W)
{
    return word_at(W, W->at);
}

static __always_inline u64 available(struct work *W)
{
    return W->end - W->at;
}

/* The position in the stream of the parser's next byte. */
static __always_inline u64 position(struct work *W)
{
    return W->next - available(W);
}

/* Whether the bytes that have come agree with these first `count` of a word. */
static __always_inline int may_begin_with(struct work *W, u64 word, u64 count)
{
    if (LIKELY(available(W) >= count))
        return first_bytes(next_word(W), count) == word;
    return !first_bytes(next_word(W) ^ word, available(W));
}
#define MAY_BEGIN_WITH(W, text) may_begin_with(W, WORD_OF(text), sizeof(text) - 1)

/* Pass over bytes, of which some may be yet to come. The parser must then end its step. */
static __always_inline int pass_over(struct parser p, u64 count)
{
    if (count <= available(p.W)) {
        p.W->at += count;
    } else {
        p.S->skip = count - available(p.W);
        p.W->at = p.W->end;
    }
    return GO_ON;
}

/* The same, up to a position that the parser must not have passed. */
static __always_inline int pass_on_to(struct parser p, u64 wanted)
{
    return FAILED(wanted - position(p.W)) ? MALFORMED : pass_over(p, wanted - position(p.W));
}

/* Go on to the next byte that is `one`, or that is `below` a limit. It gives false if the window ends first. */
static __always_inline int pass_until(struct work *W, u8 one, u8 below)
{
    u64 at = W->at, end = W->end, found = 0;

#pragma nounroll
    for (u64 turn = 0; turn < (CARRY + CHUNK) / 8; turn++) {
        u64 word = word_at(W, at);

        found = bytes_equal(word, one) | (below ? bytes_below(word, below) : 0);
        if (found || (at += 8) >= end)
            break;
    }
    /* In this way the verifier does not know at which turn the loop has ended. */
    ONCE(W->at) = at + first_of(found);
    if (ONCE(W->at) < W->end)
        return 1;
    W->at = W->end;
    return 0;
}

/* Go past the next byte of this value. */
static __always_inline int pass_byte(struct work *W, u8 byte)
{
    if (!pass_until(W, byte, 0))
        return 0;
    W->at++;
    return 1;
}

/* Whether the window has the end of the line at which the parser stands. The parser stays where it is. */
static __always_inline int has_whole_line(struct work *W)
{
    u64 at = W->at, is_whole = pass_byte(W, '\n');

    W->at = at;
    return is_whole;
}

/* Add the next digits to the stream's `number`. It gives GO_ON once another byte has come, which it leaves.
 * `base` is 10 or 16. */
static __always_inline int read_digits(struct parser p, int base)
{
    u64 at = p.W->at, end = p.W->end, number = p.S->number;

#pragma nounroll
    for (u64 turn = 0; turn < MOST_DIGITS && at < end; turn++, at++) {
        u64 byte = *in_window(p.W, at);

        if (base == 10 ? byte - '0' > 9 : !(u8)(bytes_between(byte, '0', '9') | bytes_between(byte | 0x20, 'a', 'f')))
            break;
        number = number * base + (byte & 0xf) + (base == 10 ? 0 : 9 * (byte >> 6));
        OPAQUE(at);
    }
    ONCE(p.S->number) = number;
    ONCE(p.W->value) = at - p.W->at;
    p.W->at += ONCE(p.W->value);
    if (ONCE(p.W->value) >= MOST_DIGITS || ONCE(p.S->number) >> 48)
        return MALFORMED;
    return available(p.W) ? GO_ON : NEEDS_MORE;
}

/* The text of a request. It is kept up to a byte more than any expression can read, so that a cut shows. */

static __always_inline char *end_of_text(struct connection *C)
{
    char *end = C->text;
    u64 length = ONCE(C->text_length);

    /* One statement, for the same reason as in ELEMENT. */
    asm volatile("if %1 <= %2 goto +1; %1 = %2; %0 += %1" : "+r"(end), "+r"(length) : "i"(SEARCHED_SIZE + 1));
    return end;
}

static __always_inline void add_to_text(struct parser p, u64 word, u64 count)
{
    if (p.keeps & KEEPS_TEXT) {
        *(u64 *)end_of_text(p.C) = word;
        p.C->text_length += count;
    }
}

/* Add the bytes that the parser has passed since it was at this place in the window. */
static __always_inline void add_passed_to_text(struct parser p, u64 earlier)
{
    if (p.keeps & KEEPS_TEXT) {
        char *end = end_of_text(p.C);
        u64 count = p.W->at - earlier, from = PLAIN(in_window(p.W, earlier));

        p.C->text_length += count;
        AT_MOST(count, CARRY + CHUNK);
        read_kernel(end, count, from);
    }
}

static __always_inline void finish_text(struct parser p)
{
    if (p.keeps & KEEPS_TEXT) {
        *end_of_text(p.C) = 0;
        p.W->values[REQUEST_TEXT] = PLAIN(p.C->text);
    }
}

/* Messages. */

/* Note the first byte of a message. A parser may do so again, while it waits for more of it. */
static __always_inline void begin_message(struct parser p)
{
    if (!p.S->since) {
        p.S->since = p.W->values[REQUEST_ENTERED] ?: p.W->values[REQUEST_TIME];
        p.S->mark = position(p.W);
    }
}

static __always_inline u64 message_size(struct parser p)
{
    return position(p.W) - p.S->mark;
}

static __always_inline void end_message(struct parser p)
{
    p.S->since = 0;
    p.S->state = BETWEEN_MESSAGES;
}

/* The queue. The lower bits of a note are the protocol's. The rest are the request's size, if the probe asks for it. */

enum { NOTE_BITS = 8 };

static __always_inline u64 queue_length(struct connection *C)
{
    return ONCE(C->begun) - ONCE(C->ended);
}

static __always_inline u64 *note_at_hand(struct connection *C, u64 number)
{
    OPAQUE(number);
    return &C->notes[number % NOTES_AT_HAND];
}

static __always_inline u64 *spilled_note(struct work *W, struct connection *C, u64 number)
{
    if (LIKELY(!ONCE(C->spilled_notes)))
        return 0;
    W->key[0] = C->id + number;
    return map_lookup(MAP(NOTES_MAP), W->key);
}

/* The note of a request in the queue. One whose note was spilled finds 0 at hand, since each leaves that behind. */
static __always_inline u64 note_of(struct parser p, u64 number)
{
    u64 *spilled = spilled_note(p.W, p.C, number);

    return *note_at_hand(p.C, number) | (spilled ? *spilled : 0);
}

/* Set bits in the note of the request with this number, unless that has been answered. */
static __always_inline int add_to_note(struct parser p, u64 number, u64 bits)
{
    u64 place = number - ONCE(p.C->ended), *spilled;

    if (!bits || FAILED(place))
        return GO_ON;
    if (LIKELY(place < NOTES_AT_HAND)) {
        *note_at_hand(p.C, number) |= bits;
    } else if ((spilled = spilled_note(p.W, p.C, number))) {
        *spilled |= bits;
    } else {
        p.W->key[0] = p.C->id + number;
        p.W->value = bits;
        if (map_update(MAP(NOTES_MAP), p.W->key, &p.W->value, IF_NEW)) {
            p.W->failure = QUEUE_FULL;
            return MALFORMED;
        }
        ATOMIC_ADD(p.C->spilled_notes, 1);
    }
    return GO_ON;
}

static __always_inline u64 size_as_note(struct parser p)
{
    return p.keeps & KEEPS_SIZE ? message_size(p) << NOTE_BITS : 0;
}

/* Add an entry to the queue that is no request, but that gets an answer. */
static __always_inline int enqueue(struct parser p, u64 note)
{
    if (add_to_note(p, p.C->begun, note) == MALFORMED)
        return MALFORMED;
    ONCE(p.C->begun) = p.C->begun + 1;
    return GO_ON;
}

/* Take the first entry out of the queue, and give its note. */
static __always_inline u64 dequeue(struct work *W, struct connection *C)
{
    u64 number = C->ended, *at_hand = note_at_hand(C, number), note = *at_hand;
    u64 *spilled = spilled_note(W, C, number);

    if (spilled) {
        note |= *spilled;
        map_delete(MAP(NOTES_MAP), W->key);
        ATOMIC_ADD(C->spilled_notes, -1);
    }
    ONCE(*at_hand) = 0;
    ONCE(C->ended) = number + 1;
    W->values[REQUEST_KEY] = C->id + number;
    return note;
}

/* Have a request saved under a key. The values that its protocol has at the start must have been set. */
static __always_inline void begin_with_key(struct parser p, u64 key, u64 since)
{
    p.C->is_confirmed = 1;
    p.W->values[REQUEST_KEY] = key;
    p.W->values[REQUEST_SINCE] = since;
    if (UNLIKELY(p.C->is_amid_others))
        p.W->verdict = LOOK_AGAIN;
    else
        p.W->action = BEGIN_REQUEST;
}

/* The same for one that joins the queue. A step may do only one of these three, and must then end. */
static __always_inline int begin_request(struct parser p, u64 note)
{
    u64 key = p.C->id + p.C->begun;

    if (enqueue(p, note) == MALFORMED)
        return MALFORMED;
    begin_with_key(p, key, p.C->streams[ASKS].since);
    return GO_ON;
}

/* The message that ends here has answered the first request in the queue. It gives that request's note. */
static __always_inline u64 end_request(struct parser p)
{
    u64 note = dequeue(p.W, p.C);

    p.W->values[REQUEST_REQUEST_BYTES] = note >> NOTE_BITS;
    p.W->values[REQUEST_RESPONSE_BYTES] = message_size(p);
    p.W->action = END_REQUEST;
    end_message(p);
    return note;
}

static __always_inline void drop_request(struct parser p, enum loss loss)
{
    dequeue(p.W, p.C);
    p.W->drop = loss;
    p.W->action = DROP_REQUEST;
}

/* Follow the connection no further. */
static __always_inline int leave_as(struct parser p, enum verdict verdict)
{
    p.W->verdict = verdict;
    return GO_ON;
}

/* Whether the window begins with a record of TLS: a hello, or on an older connection any data. */
static __always_inline int is_tls_hello(struct work *W)
{
    return available(W) >= 3 && (next_word(W) & 0xfcffff) == 0x000316;
}

static __always_inline int is_tls_data(struct work *W)
{
    return available(W) >= 3 && (next_word(W) & 0xfcffff) == 0x000317;
}

static __always_inline int is_tls(struct work *W)
{
    return is_tls_hello(W) || is_tls_data(W);
}

static __always_inline u64 port_of_server(struct ends *ends)
{
    return ends->side == SERVER ? ends->local_port : ends->peer_port;
}
