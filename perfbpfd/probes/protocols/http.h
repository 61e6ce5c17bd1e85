/* HTTP/1, by RFC 9112. A request is saved at the end of its first line, since a server may answer from then on. */

enum {
    HTTP_IN_PROXY_LINE = 1, HTTP_IN_AUTHORITY, HTTP_IN_PATH, HTTP_IN_QUERY, HTTP_AT_VERSION,
    HTTP_IN_LINE, HTTP_AT_LINE, HTTP_BEFORE_LENGTH, HTTP_IN_LENGTH,
    HTTP_AFTER_CHUNK, HTTP_IN_CHUNK_SIZE, HTTP_IN_CHUNK_LINE, HTTP_UNTIL_CLOSE, HTTP_COMPLETE,
};
/* A stream's flags, and a request's note. */
enum { HTTP_HAS_LENGTH = 1, HTTP_IS_CHUNKED = 2, HTTP_IN_TRAILERS = 4, HTTP_EXPECTS = 8 };
enum { HTTP_IS_HEAD = 1, HTTP_IS_CONNECT = 2 };
/* The longest name of a header that matters fits in so many bytes. */
enum { HTTP_LONGEST_NAME = 18, HTTP_LONGEST_METHOD = 15, HTTP_PROXY_HEADER_SIZE = 16 };
enum { HTTP_WORDS_PER_SCAN = 8 };
#define HTTP_PROXY_SIGNATURE "\r\n\r\n\0\r\nQ"

struct http {
    u64 method[2], status;
    /* After the response that is under way, the connection carries another protocol. */
    u64 is_upgraded;
    /* The position at which the body of the latest request begins, if that waits for 100 Continue. */
    u64 withheld_body;
};
#define HTTP ((struct http *)p.C->own)

/* How many of a word's first bytes may be those of a method. */
static __always_inline u64 http_count_capitals(u64 word)
{
    u64 fitting = bytes_between(word, 'A', 'Z') | bytes_between(word, '-', '-') | bytes_between(word, '_', '_');

    return count_before(fitting ^ EACH_BYTE(0x80));
}

/* Whether it is the frame of HTTP/2 that begins a request: with a short length that the call has, the type 1,
 * the flag END_HEADERS among those of that type, and the odd number of a stream. */
static __always_inline int http_is_frame_of_headers(struct work *W)
{
    u8 *frame = in_window(W, W->at);
    u64 length = frame[0] << 16 | frame[1] << 8 | frame[2];

    return available(W) > 9 && length && length + 9 <= available(W) + W->left && length <= 1 << 14 && frame[3] == 1
        && (frame[4] & ~0x29) == 0x4 && frame[5] < 0x80 && frame[8] & 1;
}

static __always_inline int http_look(struct work *W)
{
    u64 word = next_word(W), capitals = http_count_capitals(word);

    if (is_tls(W))
        return ENCRYPTED;
    if (http_is_frame_of_headers(W))
        return IS_HTTP2;
    if (BEGINS_WITH(word, "HTTP/1.") && available(W) >= 8)
        return BEGINS_RESPONSE;
    if (MAY_BEGIN_WITH(W, "\r\n") || capitals >= lesser(available(W), 8))
        return BEGINS_REQUEST;
    return capitals && (u8)(word >> 8 * capitals) == ' ' ? BEGINS_REQUEST : UNDECIDED;
}

/* Whether a line may end the head, or say where the message ends. The lower 5 bits of a letter tell it in any case. */
static __always_inline int http_may_matter(u8 *line, u8 *end)
{
    u64 first = 1ULL << *line % 32;

    if (LIKELY(!(first & (1 << 'c' % 32 | 1 << 't' % 32 | 1 << 'e' % 32 | 1 << '\r' | 1 << '\n'))))
        return 0;
    u64 name = *(u64 *)line | EACH_BYTE(0x20);

    return *line < ' ' || line + HTTP_LONGEST_NAME > end || name == WORD_OF("transfer") || BEGINS_WITH(name, "expect:")
        || (name == WORD_OF("content-") && (line[9] | 0x20) == 'e');
}

/* The routine SCAN: go a few words towards the start of the next line that may matter. It gives whether it is done. */
static __always_inline int http_scan(struct work *W)
{
    u8 *word = in_window(W, W->at), *end = in_window(W, W->end);

#pragma unroll
    for (u64 turn = 0; turn < HTTP_WORDS_PER_SCAN; turn++) {
        u64 newlines = bytes_equal(((u64 *)word)[turn], '\n');

        if (newlines) {
            u64 place = 8 * turn + 1 + first_of(newlines);

            OPAQUE(place);
            u8 *line = word + (place & 0x7f);
            u64 further_newlines = newlines & (newlines - 1);

            if (further_newlines || line >= end || http_may_matter(line, end)) {
                W->at += place;
                return W->value = 1;
            }
        }
    }
    W->at += 8 * HTTP_WORDS_PER_SCAN;
    return W->at >= W->end;
}

/* It gives false if the window ends before such a line begins. */
static __always_inline int http_pass_lines(struct parser p)
{
    p.W->value = 0;
    REPEAT(SCAN, CARRY + CHUNK, p.run);
    if (p.W->value && p.W->at <= p.W->end)
        return 1;
    p.W->at = p.W->end;
    return 0;
}

static __always_inline void http_begin_chunk(struct parser p)
{
    p.S->state = HTTP_IN_CHUNK_SIZE;
    p.S->number = 0;
    p.S->count = position(p.W);
}

/* The head of a message has ended. Find out what follows it. */
static __always_inline int http_end_head(struct parser p)
{
    struct stream *S = p.S;

    S->state = HTTP_COMPLETE;
    if (S->flags & HTTP_IN_TRAILERS)
        return GO_ON;
    if (p.W->is_asking) {
        HTTP->withheld_body = S->flags & HTTP_EXPECTS ? position(p.W) : 0;
    } else {
        u64 status = HTTP->status, note = note_of(p, p.C->ended);

        if (status == 101 || (note & HTTP_IS_CONNECT && status - 200 < 100)) {
            HTTP->is_upgraded = 1;
            return GO_ON;
        }
        if (status < 200) {
            HTTP->withheld_body = 0;
            S->state = BETWEEN_MESSAGES;
        }
        if (status < 200 || status == 204 || status == 304 || note & HTTP_IS_HEAD)
            return GO_ON;
        if (!(S->flags & (HTTP_HAS_LENGTH | HTTP_IS_CHUNKED))) {
            S->state = HTTP_UNTIL_CLOSE;
            return pass_over(p, 1ULL << 62);
        }
    }
    if (!(S->flags & HTTP_IS_CHUNKED))
        return pass_over(p, S->number);
    http_begin_chunk(p);
    return GO_ON;
}

/* Take the start of a line in the head or among the trailers. */
static __always_inline int http_read_line(struct parser p)
{
    struct work *W = p.W;
    u64 word = next_word(W), name = word | EACH_BYTE(0x20), rest = word_at(W, W->at + 8) | EACH_BYTE(0x20);

    if (MAY_BEGIN_WITH(W, "\r\n") || (u8)word == '\n') {
        u64 size = (u8)word == '\n' ? 1 : 2;

        if (available(W) < size)
            return NEEDS_MORE;
        W->at += size;
        return http_end_head(p);
    }
    if (available(W) < HTTP_LONGEST_NAME && !has_whole_line(W))
        return NEEDS_MORE;
    p.S->state = HTTP_IN_LINE;
    if (p.S->flags & HTTP_IN_TRAILERS)
        return GO_ON;
    if (name == WORD_OF("content-") && BEGINS_WITH(rest, "length:") && available(W) > 15) {
        W->at += 15;
        p.S->flags |= HTTP_HAS_LENGTH;
        p.S->state = HTTP_BEFORE_LENGTH;
    } else if (name == WORD_OF("transfer") && rest == WORD_OF("-encodin") && available(W) >= HTTP_LONGEST_NAME) {
        p.S->flags |= (u16)(word_at(W, W->at + 16) | 0x20) == WORD_OF("g:") ? HTTP_IS_CHUNKED : 0;
    } else if (BEGINS_WITH(name, "expect:") && available(W) > 7) {
        p.S->flags |= HTTP_EXPECTS;
    }
    return GO_ON;
}

/* Take a step through the chunks of a body. `count` is where the size of the latest begins. */
static __always_inline int http_read_chunks(struct parser p)
{
    struct stream *S = p.S;
    int outcome;

    if (S->state == HTTP_AFTER_CHUNK) {
        if (!available(p.W))
            return NEEDS_MORE;
        u8 byte = next_word(p.W);

        p.W->at++;
        if (byte != '\n')
            return byte == '\r' ? GO_ON : MALFORMED;
        http_begin_chunk(p);
    }
    if (S->state == HTTP_IN_CHUNK_SIZE) {
        if ((outcome = read_digits(p, 16)) != GO_ON)
            return outcome;
        if (position(p.W) == S->count)
            return MALFORMED;
        S->state = HTTP_IN_CHUNK_LINE;
    }
    if (!pass_byte(p.W, '\n'))
        return NEEDS_MORE;
    S->state = S->number ? HTTP_AFTER_CHUNK : HTTP_AT_LINE;
    S->flags |= S->number ? 0 : HTTP_IN_TRAILERS;
    return pass_over(p, S->number);
}

/* Take a step through what follows the first line of a message. */
static __always_inline int http_read_rest(struct parser p)
{
    struct stream *S = p.S;
    int outcome;

    if (S->state >= HTTP_AFTER_CHUNK)
        return http_read_chunks(p);
    if (S->state == HTTP_BEFORE_LENGTH) {
        u8 byte = next_word(p.W);

        if (!available(p.W))
            return NEEDS_MORE;
        if (byte == ' ' || byte == '\t') {
            p.W->at++;
            byte = next_word(p.W);
            if (!available(p.W) || byte == ' ' || byte == '\t')
                return GO_ON;
        }
        if (!is_digit(byte))
            return MALFORMED;
        S->number = 0;
        S->state = HTTP_IN_LENGTH;
    }
    if (S->state == HTTP_IN_LENGTH) {
        if ((outcome = read_digits(p, 10)) != GO_ON)
            return outcome;
        S->state = HTTP_IN_LINE;
    }
    if (S->state == HTTP_IN_LINE) {
        if (!http_pass_lines(p))
            return NEEDS_MORE;
        S->state = HTTP_AT_LINE;
    }
    return available(p.W) ? http_read_line(p) : NEEDS_MORE;
}

/* Take what a request begins with. A load balancer may first send a header of the PROXY protocol. */
static __always_inline int http_read_method(struct parser p)
{
    struct work *W = p.W;
    u64 word = next_word(W);

    if ((u8)word == '\r' || (u8)word == '\n') {
        if (p.C->is_confirmed || !MAY_BEGIN_WITH(W, HTTP_PROXY_SIGNATURE))
            return pass_over(p, 1);
        if (available(W) < HTTP_PROXY_HEADER_SIZE)
            return NEEDS_MORE;
        return pass_over(p, HTTP_PROXY_HEADER_SIZE + __builtin_bswap16(word_at(W, W->at + 14)));
    }
    begin_message(p);
    u64 length = http_count_capitals(word);

    if (length == 8)
        length += http_count_capitals(word_at(W, W->at + 8));
    if (length >= available(W) && available(W) <= HTTP_LONGEST_METHOD)
        return NEEDS_MORE;
    if (!length || length > HTTP_LONGEST_METHOD || *in_window(W, W->at + length) != ' ')
        return MALFORMED;
    HTTP->method[0] = first_bytes(word, length);
    HTTP->method[1] = length > 8 ? first_bytes(word_at(W, W->at + 8), length - 8) : 0;
    W->at += length + 1;
    p.C->text_length = p.S->count = 0;
    p.S->state = HTTP->method[0] == WORD_OF("PROXY") ? HTTP_IN_PROXY_LINE : HTTP_IN_AUTHORITY;
    return GO_ON;
}

/* Take the target of a request. Of "http://user@host/path?query" only the path is kept. */
static __always_inline int http_read_target(struct parser p)
{
    struct work *W = p.W;
    struct stream *S = p.S;

    if (!available(W))
        return NEEDS_MORE;
    if (S->state == HTTP_IN_AUTHORITY) {
        u8 byte = next_word(W);
        int is_first = !S->count, is_path = byte == '/' ? is_first || S->count == 3 : byte == '*' && is_first;

        if (byte == ' ' && is_first)
            return pass_over(p, 1);
        if (!is_path && byte > ' ' && byte != '?') {
            S->count += is_first || byte == '/';
            return pass_over(p, 1);
        }
        S->state = HTTP_IN_PATH;
    }
    u64 start = W->at;

    if (p.keeps & KEEPS_TEXT && S->state == HTTP_IN_PATH) {
        int has_ended = pass_until(W, '?', ' ' + 1);

        add_passed_to_text(p, start);
        if (!has_ended)
            return NEEDS_MORE;
        S->state = HTTP_IN_QUERY;
    }
    if (!pass_until(W, ' ', ' '))
        return NEEDS_MORE;
    S->state = HTTP_AT_VERSION;
    return GO_ON;
}

static __always_inline int http_read_version(struct parser p)
{
    struct work *W = p.W;

    if (BEGINS_WITH(next_word(W), "  ") && available(W) >= 2)
        return pass_over(p, 1);
    if (MAY_BEGIN_WITH(W, " HTTP/2.") && available(W) >= 8)
        return leave_as(p, IS_HTTP2);
    if (!MAY_BEGIN_WITH(W, " HTTP/1."))
        return MALFORMED;
    if (available(W) < 8)
        return NEEDS_MORE;
    u64 method = HTTP->method[0];

    W->at += 8;
    W->values[HTTP_METHOD] = method;
    W->values[HTTP_METHOD + 1] = HTTP->method[1];
    finish_text(p);
    p.S->state = HTTP_IN_LINE;
    p.S->flags = p.S->number = 0;
    if (method == WORD_OF("HEAD"))
        return begin_request(p, HTTP_IS_HEAD);
    return begin_request(p, method == WORD_OF("CONNECT") ? HTTP_IS_CONNECT : 0);
}

static __always_inline int http_read_request_line(struct parser p)
{
    struct stream *S = p.S;
    int outcome;

    if (S->state == BETWEEN_MESSAGES) {
        if (!available(p.W))
            return NEEDS_MORE;
        if ((outcome = http_read_method(p)) != GO_ON || S->state == BETWEEN_MESSAGES)
            return outcome;
    }
    if (S->state == HTTP_IN_PROXY_LINE) {
        if (!pass_byte(p.W, '\n'))
            return NEEDS_MORE;
        end_message(p);
        return GO_ON;
    }
    if (S->state != HTTP_AT_VERSION && ((outcome = http_read_target(p)) != GO_ON || S->state != HTTP_AT_VERSION))
        return outcome;
    return http_read_version(p);
}

static __always_inline int http_end_response(struct parser p)
{
    struct stream *asks = &p.C->streams[ASKS];
    u64 is_early = queue_length(p.C) == 1 && asks->state >= HTTP_IN_LINE;

    p.W->values[HTTP_STATUS] = HTTP->status;
    end_request(p);
    if (UNLIKELY(is_early)) {
        p.W->values[REQUEST_REQUEST_BYTES] = asks->next - asks->mark;
        /* A client that is refused before it has sent the body may or may not send it. */
        if (HTTP->withheld_body == asks->next && asks->next)
            return leave_as(p, LOOK_AGAIN);
    }
    return HTTP->is_upgraded ? leave_as(p, TUNNEL) : GO_ON;
}

static __always_inline int http_read_status(struct parser p)
{
    struct work *W = p.W;

    if (!available(W))
        return NEEDS_MORE;
    begin_message(p);
    if (!MAY_BEGIN_WITH(W, "HTTP/1."))
        return MALFORMED;
    if (available(W) < 12)
        return NEEDS_MORE;
    u64 digits = word_at(W, W->at + 8) ^ WORD_OF(" 000");
    u8 hundreds = digits >> 8, tens = digits >> 16, ones = digits >> 24;

    if ((u8)digits || hundreds - 1U > 8 || tens > 9 || ones > 9)
        return MALFORMED;
    HTTP->status = 100 * hundreds + 10 * tens + ones;
    if (UNLIKELY(!queue_length(p.C))) {
        /* Some servers say 408 as they close an idle connection. Any other answer is to a line that has not ended. */
        if (HTTP->status == 408 && !p.C->streams[ASKS].since)
            return leave_as(p, FOREIGN);
        p.C->is_confirmed = 1;
        return MALFORMED;
    }
    W->at += 12;
    p.S->state = HTTP_IN_LINE;
    p.S->flags = p.S->number = 0;
    return GO_ON;
}

static __always_inline int http_read(struct parser p)
{
    struct stream *S = p.S;
    int outcome = GO_ON;

    if (S->state < HTTP_IN_LINE) {
        if (p.W->is_asking)
            return http_read_request_line(p);
        if ((outcome = http_read_status(p)) != GO_ON || S->state == BETWEEN_MESSAGES)
            return outcome;
    }
    if (S->state != HTTP_COMPLETE)
        outcome = http_read_rest(p);
    if (outcome != GO_ON || S->skip || S->state != HTTP_COMPLETE)
        return outcome;
    if (!p.W->is_asking)
        return http_end_response(p);
    outcome = add_to_note(p, p.C->begun - 1, size_as_note(p));
    end_message(p);
    return outcome;
}

static __always_inline void http_close(struct parser p, int has_seen_all)
{
    if (p.S->state == HTTP_UNTIL_CLOSE && has_seen_all)
        http_end_response(p);
}
