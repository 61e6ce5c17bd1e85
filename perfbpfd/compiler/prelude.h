/* What generated programs are made of. Each declares its own structs, and these names:
 *   ctx  the hook's context      A  the probe's arena (model/arena.py)
 *   F    this hit's working room  word  a spare word on the stack
 * Helpers are declared by number, under names that bcc's rewriter does not know and leaves alone. */

static void *(*const map_lookup)(void *, void *) = (void *)1;
static long (*const map_update)(void *, void *, void *, u64) = (void *)2;
static long (*const map_delete)(void *, void *) = (void *)3;
static u64 (*const now)(void) = (void *)5;
static u64 (*const cpu_number)(void) = (void *)8;
static u64 (*const pid_and_tid)(void) = (void *)14;
static u64 (*const gid_and_uid)(void) = (void *)15;
static long (*const get_comm)(void *, u32) = (void *)16;
static long (*const ring_output)(void *, void *, u64, void *, u64) = (void *)25;
static u64 (*const task_address)(void) = (void *)35;
static long (*const get_stack)(void *, void *, u32, u64) = (void *)67;
static long (*const read_user)(void *, u32, u64) = (void *)112;
static long (*const read_kernel)(void *, u32, u64) = (void *)113;
static long (*const read_user_string)(void *, u32, u64) = (void *)114;
static long (*const read_kernel_string)(void *, u32, u64) = (void *)115;
static u64 (*const typed_task)(void) = (void *)158;
static u64 (*const function_address)(void *) = (void *)173;

/* The loader patches these three. */
#define MAP(placeholder) ((void *)bpf_pseudo_fd(1, placeholder))
#define THE_ARENA ((void *)bpf_pseudo_fd(2, 0))
#define SITE ((u64)bpf_pseudo_fd(7, 0))

enum { KEYS = 1, PENDING, EVENTS, CGROUPS };
enum { FREE, CLAIMED, LIVE, ORPHAN };
enum { IF_NEW = 1, IF_THERE = 2, ALREADY_THERE = -17, THIS_CPU = 0xffffffff };

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define ONCE(place) (*(volatile u64 *)&(place))
#define FAILED(status) ((s64)(status) < 0)
#define ATOMIC_ADD(place, n) ((void)__sync_fetch_and_add(&(place), n))
#define SWAP_IF(place, from, to) __sync_val_compare_and_swap(&(place), from, to)
/* The compiler forgets what it knew of a variable; after FINISH, of memory too. */
#define OPAQUE(variable) asm volatile("" : "+r"(variable))
#define FINISH(variable) asm volatile("" : "+r"(variable) : : "memory")
/* An element's address, or the first's if the index is not below `count`. The test and the sum are one statement:
 * else the compiler may put the index on the stack before the test, and use that copy, whose bounds 6.1 does not know. */
#define ELEMENT(array, index, count) ({ \
    typeof(&(array)[0]) element_ = (array); \
    u64 offset_ = (index); \
    asm volatile("if %1 >= %2 goto +2; %1 *= %3; %0 += %1" \
                 : "+r"(element_), "+r"(offset_) : "i"(count), "i"(sizeof(*element_))); \
    element_; })
#define AT(array, index) ELEMENT(array, index, COUNT(array))
/* An add whose result is used is also a full barrier. */
#define PUBLISH(place, n) do { u64 was = __sync_fetch_and_add(&(place), n); OPAQUE(was); } while (0)
/* Makes the verifier forget which branch a number came from; else it would walk every combination of them. */
#define SETTLE(number) ((u64)(number) + ONCE(A->zero))
#define EACH_WORD(i, bytes) _Pragma("unroll") for (u64 i = 0; i < (bytes) / 8; i++)
/* A pointer for one pass over many words. Else the compiler keeps each word's address for the next pass, on the stack. */
#define WORDS(pointer, bytes) ({ volatile u64 *w_ = (void *)(pointer); if ((bytes) > 16) OPAQUE(w_); w_; })
#define ZERO(to, bytes) do { volatile u64 *to_ = WORDS(to, bytes); EACH_WORD(i_, bytes) to_[i_] = 0; } while (0)
#define COPY(to, from, bytes) do { \
    volatile u64 *to_ = WORDS(to, bytes), *from_ = WORDS(from, bytes); \
    EACH_WORD(i_, bytes) to_[i_] = from_[i_]; } while (0)
#define SPREAD(hash, array) ((hash) * 0x9e3779b97f4a7c15ULL >> (64 - __builtin_ctzll(COUNT(array))))

/* Kernel addresses have the top bit set. A failed read zeroes its target, so the rest of a chain fails too. */
#define PEEK(to, bytes, from) ({ u64 at_ = from; FAILED(at_) ? read_kernel(to, bytes, at_) : read_user(to, bytes, at_); })
#define PEEK_STRING(to, bytes, from) \
    ({ u64 at_ = from; FAILED(at_) ? read_kernel_string(to, bytes, at_) : read_user_string(to, bytes, at_); })
/* A pointer as a mere number, of which the verifier tracks nothing. */
#define PLAIN_AT(address) ({ read_kernel(&word, 8, (u64)(address)); word; })
#define PLAIN(pointer) ({ ONCE(word) = (u64)(pointer); PLAIN_AT(&word); })

#define TABLE(n) (((u64 *)table)[n])
#define CPU_INDEX (cpu_number() & (COUNT(A->cpus) - 1))
#define CPU (&A->cpus[CPU_INDEX])
/* EXCLUSIVE: the kernel never runs two of the probe's programs at once on a CPU, so its own words need no lock. */
#define ADD_OWN(place, n) do { if (EXCLUSIVE) (place) += (n); else ATOMIC_ADD(place, n); } while (0)
#define ADD_SERIES(place, n) do { if (LABELLED) ATOMIC_ADD(place, n); else ADD_OWN(place, n); } while (0)
#define BOOK(book) ADD_OWN(CPU->book, 1)
#define LEAVE(book) do { BOOK(book); goto out; } while (0)

/* Room for what does not fit the stack. Programs may interrupt each other, so each takes a block of its own.
 * False if all are taken. `block` is never NULL: older verifiers cannot tell that such a test was made. */
#define CLAIM(block) ({ \
    u64 levels_ = COUNT(A->scratch) / COUNT(A->cpus), first_ = CPU_INDEX * levels_, level_; \
    _Pragma("nounroll") for (level_ = 0; level_ < levels_; level_++) \
        if (!SWAP_IF(A->scratch[first_ + level_].busy, 0, 1)) \
            break; \
    level_ = SETTLE(level_); \
    u64 index_ = first_ + level_; \
    OPAQUE(index_); \
    block = &A->scratch[index_ & (COUNT(A->scratch) - 1)]; \
    level_ < levels_; })
#define RELEASE(block) PUBLISH((block)->busy, -1)

#define HOLDS_KEY(slot) ({ \
    u64 differs_ = ONCE((slot)->state) ^ LIVE; \
    u64 *theirs_ = (u64 *)WORDS(&(slot)->key, sizeof(F->key)), *ours_ = (u64 *)WORDS(&F->key, sizeof(F->key)); \
    EACH_WORD(i_, sizeof(F->key)) { \
        differs_ |= theirs_[i_] ^ ours_[i_]; \
        if (i_ % 2 && sizeof(F->key) > 16) \
            FINISH(differs_); \
    } \
    OPAQUE(differs_); \
    !differs_; })

/* The words of the series for F->key: by way of `recent`, else of the hash map, else of a free slot.
 * Both ways are mere hints, checked against the slot. Two CPUs may both take a slot for a new key;
 * the loser counts its hit in its own, and the daemon adds them up. With no slot left, it is overflow. */
#define FIND_SERIES() ({ \
    __label__ found_; \
    u64 *series_, hash_ = 0; \
    u64 *key_ = (u64 *)WORDS(&F->key, sizeof(F->key)); \
    EACH_WORD(i_, sizeof(F->key)) { \
        hash_ = hash_ * 0x100000001b3ULL + key_[i_]; \
        if (i_ % 2 && sizeof(F->key) > 16) \
            FINISH(hash_); \
    } \
    u64 *recent_ = &A->recent[SPREAD(hash_, A->recent)], n_; \
    struct slot *slot_ = AT(A->slots, ONCE(*recent_)); \
    if (__builtin_expect(HOLDS_KEY(slot_), 1)) { \
        series_ = slot_->series; \
        goto found_; \
    } \
    u64 *known_ = map_lookup(MAP(KEYS), &F->key); \
    if (known_ && (slot_ = AT(A->slots, n_ = ONCE(*known_)), HOLDS_KEY(slot_))) { \
        ONCE(*recent_) = n_; \
        series_ = slot_->series; \
        goto found_; \
    } \
    _Pragma("nounroll") for (int try_ = 0; try_ < 8 && ONCE(A->cursor) < ONCE(A->free_count); try_++) { \
        u64 next_ = __sync_fetch_and_add(&A->cursor, 1); \
        if (next_ >= COUNT(A->free) || (n_ = ONCE(*AT(A->free, next_))) >= COUNT(A->slots)) \
            break; \
        slot_ = AT(A->slots, n_); \
        if (SWAP_IF(slot_->state, FREE, CLAIMED) != FREE) \
            continue; \
        ATOMIC_ADD(A->claims, 1); \
        COPY(&slot_->key, &F->key, sizeof(F->key)); \
        PUBLISH(slot_->state, LIVE - CLAIMED); \
        word = n_; \
        if (map_update(MAP(KEYS), &F->key, &word, IF_NEW)) \
            ONCE(slot_->state) = ORPHAN; \
        series_ = slot_->series; \
        goto found_; \
    } \
    series_ = CPU->home; \
found_: \
    series_; })

/* Saves F->call under F->match. `again` is the book for a start that finds an earlier one there. */
#define SAVE_IN_MAP(again, replaces) ({ \
    long status_ = (int)map_update(MAP(PENDING), &F->match, &F->call, IF_NEW); \
    if (status_ == ALREADY_THERE) { \
        if (!(replaces) || !map_update(MAP(PENDING), &F->match, &F->call, IF_THERE)) \
            LEAVE(again); \
        status_ = map_update(MAP(PENDING), &F->match, &F->call, IF_NEW); \
    } \
    if (status_) \
        LEAVE(pending_full); })

/* Whoever deletes a start books it, so an end and the sweeper never both do. */
#define TAKE_FROM_MAP() ({ \
    struct call *call_ = map_lookup(MAP(PENDING), &F->match); \
    if (call_) \
        COPY(&F->call, call_, sizeof(F->call)); \
    call_ && !map_delete(MAP(PENDING), &F->match); })

/* A call from entry to return takes the cell that its id points to. Only if that is in use does it spill to the map. */
#define CELL (&A->cells[SPREAD(F->match.id, A->cells)])
#define FREE_CELL(cell, owner) (ONCE((cell)->call.since) = 0, SWAP_IF((cell)->id, owner, 0) == (owner))

/* An entry with the id of an earlier one proves that the earlier return was missed. */
#define FORGET_CALL() do { \
    struct cell *cell_ = CELL; \
    if (__builtin_expect(ONCE(cell_->id) == F->match.id, 0) && FREE_CELL(cell_, F->match.id)) \
        BOOK(missed_return); \
    if (__builtin_expect(ONCE(A->spilled), 0) && !map_delete(MAP(PENDING), &F->match)) { \
        ATOMIC_ADD(A->spilled, -1); \
        BOOK(missed_return); \
    } } while (0)

#define SAVE_CALL() do { \
    struct cell *cell_ = CELL; \
    if (__builtin_expect(!SWAP_IF(cell_->id, 0, F->match.id), 1)) { \
        COPY(&cell_->call, &F->call, sizeof(F->call)); \
    } else { \
        SAVE_IN_MAP(missed_return, 1); \
        ATOMIC_ADD(A->spilled, 1); \
    } } while (0)

#define TAKE_CALL() ({ \
    struct cell *cell_ = CELL; \
    int taken_ = 0; \
    if (__builtin_expect(ONCE(cell_->id) == F->match.id, 1)) { \
        COPY(&F->call, &cell_->call, sizeof(F->call)); \
        taken_ = FREE_CELL(cell_, F->match.id); \
    } else if (ONCE(A->spilled) && TAKE_FROM_MAP()) { \
        ATOMIC_ADD(A->spilled, -1); \
        taken_ = 1; \
    } \
    taken_; })

/* The sweeper, run by the daemon for one start that it has given up on, if that start is still the same. */
#define SWEEP_MAP() ({ \
    struct call *call_ = map_lookup(MAP(PENDING), &A->doomed); \
    call_ && call_->since == A->doomed_since && !map_delete(MAP(PENDING), &A->doomed); })
#define SWEEP_CALL() ({ \
    u64 n_ = ONCE(A->doomed_cell); \
    int swept_ = 0; \
    if (n_ < COUNT(A->cells)) { \
        struct cell *cell_ = AT(A->cells, n_); \
        swept_ = cell_->call.since == A->doomed_since && FREE_CELL(cell_, A->doomed.id); \
    } else if (SWEEP_MAP()) { \
        ATOMIC_ADD(A->spilled, -1); \
        swept_ = 1; \
    } \
    swept_; })

enum { DEEPEST = 16, NAME_ROOM = 256 };
struct cgroup_name { char path[768], unit[NAME_ROOM]; };
struct cgroup_work { struct cgroup_name name; u64 parts[DEEPEST], node, ending; };

#define ENDING(a, b, c, d, e) (a | b << 8 | c << 16 | (u64)d << 24 | (u64)e << 32)

/* Writes the path of a kernfs node, and its first part that is no slice if that is a unit. False if it does not fit. */
static __always_inline int spell_cgroup(struct cgroup_work *work, u64 parent_at, u64 name_at, u64 zero)
{
    u64 depth, length = 0, in_slices = 1 + zero;

#pragma nounroll
    for (depth = 0;; depth++) {
        u64 node = work->node;

        if (read_kernel(&work->node, 8, node + parent_at))
            return 0;
        if (!work->node)
            break;
        if (depth >= DEEPEST)
            return 0;
        read_kernel(&work->parts[depth], 8, node + name_at);
    }
    depth += zero;
    ONCE(work->name.path[0]) = '/';
    ONCE(work->name.unit[0]) = 0;
#pragma nounroll
    for (int i = 0; i < DEEPEST && depth; i++) {
        u64 part = work->parts[--depth & (DEEPEST - 1)];

        if (length >= sizeof(work->name.path) - NAME_ROOM)
            return 0;
        char *end = ELEMENT(work->name.path, length, sizeof(work->name.path) - NAME_ROOM);
        *end = '/';
        long size = read_kernel_string(end + 1, NAME_ROOM, part);
        if (size < 0)
            return 0;
        length += size + zero;
        if (!in_slices)
            continue;
        work->ending = 0;
        read_kernel(&work->ending, 5, part + size - 6);
        u64 ending = work->ending;
        in_slices = (ending == ENDING('s', 'l', 'i', 'c', 'e')) + zero;
        if (ending == ENDING('r', 'v', 'i', 'c', 'e') || ending == ENDING('s', 'c', 'o', 'p', 'e') ||
            ending == ENDING('o', 'c', 'k', 'e', 't') || ending == ENDING('m', 'o', 'u', 'n', 't') ||
            ending == ENDING('.', 's', 'w', 'a', 'p'))
            read_kernel_string(work->name.unit, NAME_ROOM, part);
    }
    return 1;
}

/* The address of a cgroup's names, written down if they are new; 0 if that cannot be done. */
#define CGROUP_NAME(kernfs_node, cgroup_id, fault, parent_at, name_at) ({ \
    word = cgroup_id; \
    void *name_ = map_lookup(MAP(CGROUPS), &word); \
    struct scratch *block_; \
    if (!name_ && !FAILED(fault) && CLAIM(block_)) { \
        struct cgroup_work *work_ = (void *)block_->words; \
        work_->node = kernfs_node; \
        if (spell_cgroup(work_, parent_at, name_at, ONCE(A->zero))) \
            map_update(MAP(CGROUPS), &word, &work_->name, IF_NEW); \
        RELEASE(block_); \
        ATOMIC_ADD(A->cgroups_met, 1); \
        name_ = map_lookup(MAP(CGROUPS), &word); \
    } \
    (u64)name_; })
