/* Walking the frames of CPython's running thread. layouts.py describes what is read and what is sent.
 *
 * It needs nothing from the unwinder about the process, so it works at the first hit. The thread's state is in one of
 * the C library's slots for thread-specific data, also while the thread does not hold the GIL. It is known by having
 * the thread's own id, and its layout by leading to a code object whose type has the right size. */

enum { MUSL_SLOT_WORDS = 32, THREAD_LOCAL_WORDS = 64, OWN_WORDS = GLIBC_SLOT_WORDS + THREAD_LOCAL_WORDS };
enum { LOWEST_POINTER = 1 << 16, STATE_BYTES = 184, OBJECT_ROOM = 256 + 8 };
/* Past the head of any object: a type's size and flags, and the content of bytes. And the flag for immutable types. */
enum { TYPE_SIZE = 16, TYPE_FLAGS = 152, BYTES_CONTENT = 16, IMMUTABLE_BIT = 8 };
/* The C library's own records have the thread's id too, so a few things may look like its state. */
enum { MOST_STATES_TRIED = 3 };
/* Before 3.12: where a string or bytes have their length, with their hash after it, and where their content begins. */
enum { TEXT_LENGTH = 16, OLD_STRING_HEAD = 48, OLD_BYTES_HEAD = 32 };
/* So much is compared of each: all that a frame shows of the name and of the path, and the start of the lines. */
enum { OF_NAME = PYTHON_NAME_BYTES - OLD_STRING_HEAD, OF_FILE = PYTHON_FILE_BYTES - OLD_STRING_HEAD, OF_LINES = 128 };

struct python_description {
    struct description_head head;
    u64 lacks_lines;
    char code[PYTHON_CODE_BYTES], name[PYTHON_NAME_BYTES], file[PYTHON_FILE_BYTES];
    char lines[PYTHON_MOST_TABLE_BYTES];
};

/* The function of a frame, and which of the words that are sent is that frame's. */
struct python_function {
    volatile u64 code, name, file, lines, hash, place;
};

/* As in struct stack_work, the verifier does not follow these values. Each loop hides the pointer to them from the
 * compiler, which would otherwise work out every member's address beforehand and run out of stack. */
struct python_work {
    struct python_layout is;
    volatile u64 family, process, thread, stack_pointer, slot_count, layout, cframe, frame, sent, function_count, word;
    volatile u64 slots[OWN_WORDS + MUSL_SLOT_WORDS], text[64];
    char of_state[OBJECT_ROOM], of_frame[OBJECT_ROOM], of_code[OBJECT_ROOM];
    struct python_function functions[256];
    struct python_description description;
};
_Static_assert(sizeof(struct python_work) <= ROOM_FOR_INTERPRETERS, "a block has too little room");
_Static_assert(PYTHON_MOST_FRAMES < 256, "a byte counts the functions");
_Static_assert(OF_FILE < 8 * 64, "`text` has too little room");
_Static_assert(2 * PYTHON_MOST_FRAMES + 2 <= MOST_INTERPRETED, "a record has too little room");

/* The word at an offset in a copy of an object. */
#define MEMBER(copy, offset) (*(volatile u64 *)((copy) + ((offset) & 255)))
/* All ones if a flag of the layout's is set. It saves the verifier a branch. */
#define MASK_IF(flag) ({ u64 all_ = ~ALL_ONES_IF_ZERO(flag); OPAQUE(all_); all_; })
#define IS_OWN_ID(offset) (at->thread - MEMBER(at->of_state, offset) <= NEAR_THREAD)

static __always_inline void read_python_slots(struct python_work *at)
{
    read_user((void *)at->slots, 8 * GLIBC_SLOT_WORDS, at->thread + GLIBC_SLOTS);
    read_user((void *)&at->slots[GLIBC_SLOT_WORDS], 8 * THREAD_LOCAL_WORDS, at->thread + THREAD_LOCALS);
    read_user((void *)&at->word, 8, at->thread + MUSL_SLOTS);
    /* Reading nothing is much quicker than failing to read. */
    u64 of_musl = MUSL_SLOT_WORDS & MASK_IF(at->word >> 16);

    read_user((void *)&at->slots[OWN_WORDS], 8 * of_musl, at->word);
    at->slot_count = OWN_WORDS + of_musl;
}

/* Leave a copy of the next thing that has the thread's id in `of_state`, and tell whether there is one. */
static __always_inline int find_python_state(struct python_work *at)
{
#pragma nounroll
    for (u64 turn = 0; turn < COUNT(at->slots) && turn < at->slot_count; turn++) {
        OPAQUE(turn);
        OPAQUE(at);
        volatile u64 *slot = AT(at->slots, turn);
        u64 state = *slot;

        if (LIKELY(state - LOWEST_POINTER >= (1ULL << ADDRESS_BITS)))
            continue;
        *slot = 0;
        if (!read_user(at->of_state, STATE_BYTES, state) && AT_ANY_THREAD_ID(IS_OWN_ID))
            return 1;
    }
    return 0;
}

static __always_inline u64 entry_mask(struct python_work *at)
{
    u64 mask = (s64)(at->is.least_entry_mark - 1 - (u8)MEMBER(at->of_frame, at->is.entry_mark)) >> 63;

    OPAQUE(mask);
    return mask;
}

/* The two low bits may be a tag. */
#define CODE_OF_FRAME (MEMBER(at->of_frame, at->is.code) & ~3ULL)

/* Whether the layout in `is` fits. If it does, `frame` and `cframe` are the innermost. */
static __always_inline int fits_python_layout(struct python_work *at)
{
    at->cframe = MEMBER(at->of_state, at->is.cframe);
    at->frame = MEMBER(at->of_state, at->is.frame);
    if (read_user((void *)&at->frame, 8 & MASK_IF(at->is.is_frame_in_cframe), at->cframe + at->is.frame) ||
        at->frame < LOWEST_POINTER || read_user(at->of_frame, at->is.frame_size & 127, at->frame))
        return 0;
    u64 size = at->is.frame_size & 127 & entry_mask(at) & MASK_IF(at->is.has_entry_frames);

    if (read_user(at->of_frame, size, MEMBER(at->of_frame, at->is.previous)) ||
        read_user((void *)&at->word, 8, CODE_OF_FRAME + at->is.object_size - 8) ||
        read_user(at->of_code, TYPE_FLAGS + 8, at->word + at->is.object_size))
        return 0;
    return MEMBER(at->of_code, TYPE_SIZE) == at->is.code_size &&
           (MEMBER(at->of_code, TYPE_FLAGS) >> IMMUTABLE_BIT & 1) == at->is.is_immutable;
}

static __always_inline int find_python_layout(struct python_work *at)
{
    struct python_layout *layouts = (void *)((char *)bpf_pseudo_fd(2, RULES_MAP) + RULE_RUNTIMES_AT);

#pragma nounroll
    for (u64 turn = 0; turn < PYTHON_LAYOUTS; turn++) {
        OPAQUE(turn);
        OPAQUE(at);
        struct python_layout *layout = ELEMENT(layouts, turn, PYTHON_LAYOUTS);

        if (!IS_OWN_ID(layout->thread_id))
            continue;
        at->layout = turn;
        read_kernel(&at->is, sizeof(at->is), (u64)layout);
        if (fits_python_layout(at))
            return 1;
    }
    return 0;
}

#define MIXED(hash, number) (((hash) ^ (hash) >> 32 ^ (number)) * RULE_MULTIPLIER)

/* Put down the function of the frame in `of_frame`, and give the frame's instruction. */
static __always_inline u64 note_python_function(struct python_work *at)
{
    struct python_function *function = &at->functions[(u8)at->function_count++];

    function->place = at->sent;
    function->code = CODE_OF_FRAME;
    read_user(at->of_code, at->is.code_size & 255, function->code);
    function->name = MEMBER(at->of_code, at->is.name);
    function->file = MEMBER(at->of_code, at->is.file);
    function->lines = MEMBER(at->of_code, at->is.lines);
    function->hash = MIXED(at->process + function->code, (u32)MEMBER(at->of_code, at->is.identifying));

    u64 copy = MEMBER(at->of_code, at->is.copies) + 8 + 8ULL * (u32)MEMBER(at->of_frame, at->is.copy_index);

    at->word = (function->code + at->is.code_size) & MASK_IF(at->is.is_instruction_pointer);
    if (at->is.copies)
        read_user((void *)&at->word, 8, copy);
    OPAQUE(at);
    return LOW_BITS(MEMBER(at->of_frame, at->is.instruction) - at->word, PYTHON_INSTRUCTION_BITS);
}

/* Write the words, as yet without identities. An older verifier goes through a loop with branches several times
 * over, so all that can wait is left to the loops that follow. */
static __always_inline void walk_python_frames(volatile u64 *to, struct python_work *at)
{
    at->sent = 1;
    at->function_count = 0;
#pragma nounroll
    for (u64 turn = 0; turn < PYTHON_MOST_FRAMES && at->frame; turn++) {
        OPAQUE(turn);
        OPAQUE(at);
        if (read_user(at->of_frame, at->is.frame_size & 127, at->frame))
            break;
        if (!(entry_mask(at) & at->is.has_entry_frames)) {
            u64 instruction = note_python_function(at);

            to[at->sent++ & (MOST_INTERPRETED - 1)] = instruction;
        }
        OPAQUE(at);
        if (entry_mask(at)) {
            u64 record = IF_ZERO(at->is.has_entry_frames, at->cframe, at->frame);

            to[at->sent++ & (MOST_INTERPRETED - 1)] = (record - at->stack_pointer) >> 3;
            read_user((void *)&at->cframe, 8 & MASK_IF(at->is.previous_cframe), at->cframe + at->is.previous_cframe);
        }
        OPAQUE(at);
        at->frame = MEMBER(at->of_frame, at->is.previous);
    }
    to[0] = at->layout | (PYTHON_IS_CUT & MASK_IF(at->frame >> 1));
}

/* Of a string or of bytes, whose content follows a head of this size: of its length, of the hash that Python may have
 * kept, and of so many bytes of its content. A string that is not ASCII has other bytes there, but always the same. */
static __always_inline u64 hash_python_text(struct python_work *at, u64 object, const int head, const int most)
{
    OPAQUE(at);
    read_user((void *)at->text, 16, object + TEXT_LENGTH);
    u64 length = at->text[0], hash = MIXED(object + at->text[1], length);

    ZERO(at->text, most);
    length = IF_ZERO(length / most, length, most);
    OPAQUE(length);
    read_user((void *)at->text, length & (sizeof(at->text) - 1), object + head);
    volatile u64 *words = WORDS(at->text, most);

    EACH_WORD(i, most) {
        hash = hash * RULE_MULTIPLIER + words[i];
        PACE(hash, i, most);
    }
    return MIXED(hash, 0);
}

/* A new function often gets the very memory of one that was freed. From 3.12 on each has a number of its own.
 * Before that, only its texts tell it from the old one. A branch in this loop would double the verifier's work. */
static __always_inline void hash_python_texts(struct python_work *at)
{
#pragma nounroll
    for (u64 turn = 0; turn < PYTHON_MOST_FRAMES && turn < at->function_count; turn++) {
        OPAQUE(turn);
        OPAQUE(at);
        struct python_function *function = AT(at->functions, turn);

        function->hash = MIXED(function->hash, hash_python_text(at, function->name, OLD_STRING_HEAD, OF_NAME));
        function->hash = MIXED(function->hash, hash_python_text(at, function->lines, OLD_BYTES_HEAD, OF_LINES));
        function->hash = MIXED(function->hash, hash_python_text(at, function->file, OLD_STRING_HEAD, OF_FILE));
    }
}

/* Copy the start of an object of any size. The page after the one that it begins in may not exist. */
#define COPY_OBJECT(to, from) do { \
    u64 object_ = (from), in_page_ = STACK_PIECE - (object_ & (STACK_PIECE - 1)); \
    in_page_ = IF_ZERO(read_user(to, sizeof(to), object_) & 15, 0, in_page_); \
    OPAQUE(in_page_); \
    /* There is room past `to`, which is filled afterwards. */ \
    read_user(to, in_page_ & (STACK_PIECE - 1) & ~MASK_IF(in_page_ / sizeof(to)), object_); \
} while (0)

/* Send the function's description, and remember that if it found room. */
static __always_inline void describe_python_function(void *ctx, struct python_work *at, u64 code)
{
    struct python_description *its = &at->description;

    read_user(its->code, at->is.code_size & 255, code);
    COPY_OBJECT(its->name, MEMBER(its->code, at->is.name));
    COPY_OBJECT(its->file, MEMBER(its->code, at->is.file));
    read_user((void *)&at->word, 8, MEMBER(its->code, at->is.lines) + at->is.object_size);
    /* A table that is too long is left out. */
    its->lacks_lines = at->word / PYTHON_MOST_TABLE_BYTES;
    at->word &= ~MASK_IF(its->lacks_lines);
    u64 lines = MEMBER(its->code, at->is.lines) + at->is.object_size + BYTES_CONTENT;
    u64 has_failed = read_user(its->lines, at->word & (PYTHON_MOST_TABLE_BYTES - 1), lines) & 15;

    its->lacks_lines |= has_failed;
    its->head.size = (sizeof(*its) - sizeof(its->lines) + (at->word & ~MASK_IF(has_failed)));
    u64 size = ONCE(its->head.size);

    /* With the ring's own head, a record then ends in the middle of a word, as all others do. */
    size = (size + 7) & ~7ULL;
    AT_MOST(size, sizeof(*its));
    has_failed = (u64)ring_output(ctx, MAP(STACKS_MAP), THIS_CPU, its, size) >> 63;
    u64 identity = ONCE(its->head.identity);

    DESCRIBED(identity) = identity & ~MASK_IF(has_failed);
}

/* Add each function's identity to its frame's word, and describe those that are new. */
static __always_inline void identify_python_functions(void *ctx, volatile u64 *to, struct python_work *at)
{
    at->description.head.time = 0;
    at->description.head.family = at->family;
#pragma nounroll
    for (u64 turn = 0; turn < PYTHON_MOST_FRAMES && turn < at->function_count; turn++) {
        OPAQUE(turn);
        OPAQUE(at);
        struct python_function *function = AT(at->functions, turn);
        u64 identity = (function->hash | PYTHON_FIRST_IDENTITY) >> PYTHON_INSTRUCTION_BITS;

        to[function->place & (MOST_INTERPRETED - 1)] |= identity << PYTHON_INSTRUCTION_BITS;
        at->description.head.identity = identity;
        if (DESCRIBED(identity) != identity)
            describe_python_function(ctx, at, function->code);
    }
}

/* Write the words for the thread's frames, and give their number. `room` is of ROOM_FOR_INTERPRETERS bytes. */
static __always_inline u64 interpreted_frames(void *ctx, volatile u64 *to, void *room, u64 family, u64 thread,
                                              u64 stack_pointer)
{
    struct python_work *at = room;

    OPAQUE(at);
    at->family = family;
    at->process = (family + (pid_and_tid() >> 32)) * RULE_MULTIPLIER;
    at->thread = thread;
    at->stack_pointer = stack_pointer;
    read_python_slots(at);
#pragma nounroll
    for (u64 turn = 1;; turn++) {
        OPAQUE(turn);
        OPAQUE(at);
        if (turn > MOST_STATES_TRIED || !find_python_state(at))
            return 0;
        if (find_python_layout(at))
            break;
    }
    walk_python_frames(to, at);
    if (at->is.identifying == at->is.first_line)
        hash_python_texts(at);
    identify_python_functions(ctx, to, at);
    return at->sent;
}
