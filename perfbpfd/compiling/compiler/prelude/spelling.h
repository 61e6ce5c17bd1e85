/* Putting a string together from pieces: a file's path, a program's arguments, or bytes that lack a NUL.
 * Each function gives a negative status if a piece cannot be read. `zero` is as in spell_cgroup(). */

/* No piece begins after SEARCHED_SIZE bytes, since nothing reads further. The room after that is for the last piece. */
struct spelling {
    char text[2 * SEARCHED_SIZE + 16];
    /* For a path: the address of each name from the file's upwards, or 0 for a step across a mount. */
    u64 names[MOST_PIECES];
    u64 mount, dentry, next;
};
_Static_assert(sizeof(struct spelling) == SPELLING_SIZE, "frames are laid out for another size");

enum { CANNOT_SPELL = -14, LONGEST_FILE_NAME = 256 };
#define END_OF(work, length) ELEMENT((work)->text, length, SEARCHED_SIZE + 2)
#define POINTER_AT(work, address) (read_kernel(&(work)->next, 8, address), (work)->next)

struct path_offsets {
    u64 path_mnt, path_dentry, mount_mnt, mnt_root, mnt_parent, mnt_mountpoint, mnt_ns;
    u64 d_parent, d_name, d_sb, s_type, type_name;
};

/* Go up from a struct path, across mounts, and note the names. It gives the number of steps, or a negative status. */
static __always_inline long climb(struct spelling *work, u64 path, struct path_offsets at)
{
    if (read_kernel(&work->mount, 8, path + at.path_mnt) || read_kernel(&work->dentry, 8, path + at.path_dentry))
        return CANNOT_SPELL;
    work->mount -= at.mount_mnt;
#pragma nounroll
    for (u64 step = 0; step < MOST_PIECES; step++) {
        OPAQUE(step);
        if (read_kernel(&work->next, 8, work->mount + at.mount_mnt + at.mnt_root))
            return CANNOT_SPELL;
        if (work->dentry == work->next) {
            if (POINTER_AT(work, work->mount + at.mnt_parent) == work->mount)
                return step;
            read_kernel(&work->dentry, 8, work->mount + at.mnt_mountpoint);
            work->mount = work->next;
            *AT(work->names, step) = 0;
        } else {
            if (POINTER_AT(work, work->dentry + at.d_parent) == work->dentry)
                return step;
            read_kernel(AT(work->names, step), 8, work->dentry + at.d_name);
            work->dentry = work->next;
        }
    }
    return CANNOT_SPELL;
}

/* What hangs in no namespace's tree, such as a pipe or a socket, begins with its file system's type and a colon. */
static __always_inline long spell_path(struct spelling *work, u64 path, struct path_offsets at, u64 zero)
{
    u64 steps = climb(work, path, at) + zero, length = 0;

    if (FAILED(steps))
        return CANNOT_SPELL;
    int is_at_root = POINTER_AT(work, work->mount + at.mount_mnt + at.mnt_root) == work->dentry;
    /* Neither NULL nor an error's number. */
    int is_in_namespace = POINTER_AT(work, work->mount + at.mnt_ns) + 4095 > 4095;
    work->text[0] = '/';
    work->text[1] = 0;
    if (!is_at_root || !is_in_namespace) {
        u64 type = POINTER_AT(work, POINTER_AT(work, work->dentry + at.d_sb) + at.s_type);

        length = read_kernel_string(work->text, 32, POINTER_AT(work, type + at.type_name)) + zero;
        *END_OF(work, length - 1) = ':';
        *END_OF(work, length) = 0;
        if (!is_at_root) {
            u64 name = POINTER_AT(work, work->dentry + at.d_name);

            length += read_kernel_string(END_OF(work, length), LONGEST_FILE_NAME, name) - 1;
        }
    }
    length += zero;
#pragma nounroll
    for (int turn = 0; turn < MOST_PIECES && steps && length <= SEARCHED_SIZE; turn++) {
        steps += zero - 1;
        u64 name = *AT(work->names, steps);
        char *slash = END_OF(work, length);

        if (name) {
            *slash = '/';
            /* The size counts the name's NUL, so it is also the length of the slash and the name. */
            long size = read_kernel_string(slash + 1, LONGEST_FILE_NAME, name);
            if (size < 0)
                return CANNOT_SPELL;
            length += size;
        }
        length += zero;
        steps += zero;
        OPAQUE(length);
        OPAQUE(steps);
    }
    return 0;
}

/* The strings of a vector that ends in NULL, or else those that lie one after another from `at` to `end`.
 * Each branch that stays in the loop multiplies the verifier's work, so the kind of memory is a constant here. */
static __always_inline long join_arguments(struct spelling *work, int is_vector, int in_kernel, u64 at, u64 end, u64 zero)
{
    u64 length = zero;

#pragma nounroll
    for (int turn = 0; length <= SEARCHED_SIZE; turn++) {
        char *piece = END_OF(work, length);

        work->next = at;
        if (is_vector && (in_kernel ? read_kernel : read_user)(&work->next, 8, at))
            return CANNOT_SPELL;
        if (is_vector ? !work->next : at >= end)
            return 0;
        if (turn)
            *piece++ = ' ';
        if (turn == MOST_PIECES) {
            /* An ellipsis in UTF-8, for the arguments that are left out. */
            piece[0] = 0xe2, piece[1] = 0x80, piece[2] = 0xa6, piece[3] = 0;
            return 0;
        }
        /* The size counts the string's NUL, so it is also the length of the space and the string. */
        long size = (in_kernel ? read_kernel_string : read_user_string)(piece, SEARCHED_SIZE + 2, work->next);
        if (size < 0)
            return CANNOT_SPELL;
        /* Linux 6.12 and earlier give 0 for a user's empty string. */
        size -= ALL_ONES_IF_ZERO(size);
        length += size - !turn + zero;
        at += is_vector ? 8 : size + zero;
        OPAQUE(length);
    }
    return 0;
}

static __always_inline long spell_arguments(struct spelling *work, int is_vector, u64 at, u64 end, u64 zero)
{
    work->text[0] = 0;
    if (!at)
        return is_vector ? 0 : CANNOT_SPELL;
    if (is_vector && IS_IN_KERNEL(at))
        return join_arguments(work, is_vector, 1, at, end, zero);
    return join_arguments(work, is_vector, 0, at, end, zero);
}

static __always_inline long spell_counted(struct spelling *work, u64 at, u64 length)
{
    if (FAILED(length))
        return CANNOT_SPELL;
    AT_MOST(length, SEARCHED_SIZE + 1);
    *END_OF(work, length) = 0;
    return length ? PEEK(work->text, length, at) : 0;
}

/* Read into `word` the pointer at a position in a vector, and give the status. It is NULL past the vector's end. */
#define PEEK_IN_VECTOR(vector, position) ({ \
    u64 status_, place_ = 0; \
    _Pragma("nounroll") do { \
        status_ = PEEK(&word, 8, (vector) + 8 * place_); \
    } while (word && place_++ < (position)); \
    word = SETTLE(word); \
    SETTLE(status_); \
})

/* The same, but past the end the status says so. `word` can then still be read, so that no failed read hides that. */
#define PEEK_STRING_IN_VECTOR(vector, position) ({ \
    u64 outcome_ = PEEK_IN_VECTOR(vector, position), is_null_ = ~SIGN_OF(word | -word); \
    OPAQUE(is_null_); \
    word |= is_null_ & (vector); \
    SETTLE(outcome_ | (is_null_ & ABSENT)); \
})

/* The 8 bytes before the NUL of a name. In `nuls_`, the lowest bit that is set is the top bit of a word's first NUL,
 * and the product has the position of that byte at its top. */
#define NAME_ENDING(name) ({ \
    u64 length_ = 0, nuls_; \
    _Pragma("nounroll") for (;; length_ += 8) { \
        read_kernel(&word, 8, (name) + length_); \
        nuls_ = (word - 0x0101010101010101ULL) & ~word & 0x8080808080808080ULL; \
        OPAQUE(length_); \
        if (nuls_ || length_ >= 256) \
            break; \
    } \
    length_ = SETTLE(length_) + (((nuls_ & -nuls_) >> 7) * 0x0001020304050607ULL >> 56); \
    PLAIN_AT((name) + length_ - 8); \
})
