/* Runs a command under ptrace, and counts how often it executes each of a list of instructions.
 *
 *   count_calls PLACES RESULTS LIMIT start|input COMMAND...
 *
 * PLACES has a line for each instruction, and RESULTS gets one, with the fields of `struct place`. A place loses its
 * breakpoint once it has run LIMIT times. With `input`, counting begins only when the command first reads its standard
 * input. The exit status is the command's.
 *
 * An instruction that works at any address has its length given, and runs from a copy, which is quick. For any other,
 * that is 0, and the breakpoint is lifted for a single step. Only one thread runs the command's code at a time, so
 * that no other can slip past meanwhile. The command may have threads, but no child processes. x86-64 only.
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

enum { FAILED = 125, SYSCALL_STOP = SIGTRAP | 0x80, INT3 = 0xcc, SYSCALL_LENGTH = 2, COPY_SIZE = 32 };
enum { MOST_PLACES = 1 << 19, TABLE_SIZE = 1 << 20, MOST_THREADS = 1024, MOST_CALLS = 1 << 16 };
enum { HOLD_MICROSECONDS = 30000, POLL_MICROSECONDS = 100, EARLY_SYSTEM_CALLS = 24 };
/* Far from the command's own mappings. Among them, so large a one would be aligned, and make theirs less random. */
#define COPIES_ADDRESS 0x100000000000ul

enum role {
    PLAIN,
    /* A function's first instruction, whose calls are watched until they return. */
    WATCHED,
    /* A call, and the instruction after it. They get their breakpoints only when a watched call is to return there. */
    CALL,
    AFTER_CALL,
};

struct place {
    /* From PLACES. */
    unsigned long offset, length;
    /* How far on its target is, if it is a branch. For AFTER_CALL, it is the distance to that call. */
    long distance;
    /* Before the execution with this number, its thread is held up, so that others overtake it. 0 is none. */
    unsigned long hold_at;
    enum role role;
    char *path;
    /* For RESULTS. */
    unsigned long executed, taken, returned;
};

/* A watched call that has not returned yet. Its return address is at `stack`. */
struct call {
    struct place *place;
    unsigned long stack, return_address;
};

struct breakpoint {
    unsigned long address;
    bool is_armed;
    unsigned char original;
    /* The address of the instruction's copy, or 0 if it has none yet. */
    unsigned long copy;
    struct place *place;
};

/* A thread that is stopped, and the signal that it is to get when it goes on. */
struct turn {
    pid_t thread;
    int signal;
};

static struct place places[MOST_PLACES];
static size_t place_count;
static unsigned long limit;
static bool is_counting;
static struct breakpoint table[TABLE_SIZE];
/* Where the copies lie in the command's memory, or 0 until there is room for them; and whose each one is. */
static unsigned long first_copy, next_copy;
static struct breakpoint *copied[TABLE_SIZE];

static struct turn queue[MOST_THREADS];
static size_t queue_head, queue_tail;
/* The thread that is running the command's code, if any; and the breakpoint that it is stepping over, if any. */
static pid_t running;
static struct breakpoint *lifted;
/* The thread that is being held up, if any, and for how many more microseconds. */
static pid_t held;
static long hold_left;
/* Some place has a `hold_at`. Then young threads are held up at random too. */
static bool has_holds;

static struct call calls[MOST_CALLS];
static size_t call_count;

/* The table's entry for an address. Its `place` is NULL if there is no breakpoint. */
static struct breakpoint *breakpoint_at(unsigned long address)
{
    size_t index = address * 0x9e3779b97f4a7c15 >> 32;
    while (table[index % TABLE_SIZE].place && table[index % TABLE_SIZE].address != address)
        index++;
    return &table[index % TABLE_SIZE];
}

/* Writes one byte of code, and returns what was there. */
static unsigned char patch(pid_t thread, unsigned long address, unsigned long byte)
{
    unsigned long aligned = address & ~7ul, shift = address % 8 * 8;
    unsigned long word = ptrace(PTRACE_PEEKTEXT, thread, aligned, 0);
    if (ptrace(PTRACE_POKETEXT, thread, aligned, (word & ~(0xfful << shift)) | byte << shift) && errno != ESRCH)
        err(FAILED, "cannot write at %#lx", address);
    return word >> shift;
}

/* Copies the instruction under a breakpoint, and adds a jump to the one that follows it. */
static void make_copy(pid_t thread, struct breakpoint *hit)
{
    static const unsigned char jump_through_next_word[] = {0xff, 0x25, 0, 0, 0, 0};
    unsigned long words[COPY_SIZE / 8], length = hit->place->length, next = hit->address + length;
    unsigned char *code = (unsigned char *)words;
    for (size_t index = 0; index < 2; index++)
        words[index] = ptrace(PTRACE_PEEKTEXT, thread, hit->address + 8 * index, 0);
    code[0] = hit->original;
    memcpy(mempcpy(code + length, jump_through_next_word, sizeof jump_through_next_word), &next, sizeof next);
    for (size_t index = 0; index < COPY_SIZE / 8; index++)
        ptrace(PTRACE_POKETEXT, thread, next_copy + 8 * index, words[index]);
    hit->copy = next_copy;
    copied[(next_copy - first_copy) / COPY_SIZE] = hit;
    next_copy += COPY_SIZE;
}

/* Turns the system call that a thread is entering into an mmap, and then lets the thread begin its own again. */
static void make_room_for_copies(pid_t thread)
{
    struct user_regs_struct own, call;
    ptrace(PTRACE_GETREGS, thread, 0, &own);
    call = own;
    call.orig_rax = SYS_mmap, call.rdi = COPIES_ADDRESS, call.rsi = TABLE_SIZE * COPY_SIZE;
    call.rdx = PROT_READ | PROT_EXEC, call.r10 = MAP_PRIVATE | MAP_ANONYMOUS, call.r8 = -1, call.r9 = 0;
    ptrace(PTRACE_SETREGS, thread, 0, &call);
    ptrace(PTRACE_SYSCALL, thread, 0, 0);
    waitpid(thread, NULL, __WALL);
    first_copy = next_copy = ptrace(PTRACE_PEEKUSER, thread, offsetof(struct user, regs.rax), 0);
    own.rax = own.orig_rax, own.rip -= SYSCALL_LENGTH;
    ptrace(PTRACE_SETREGS, thread, 0, &own);
    ptrace(PTRACE_SYSCALL, thread, 0, 0);
}

static void arm(pid_t thread, struct breakpoint *entry)
{
    if (!entry->is_armed)
        entry->original = patch(thread, entry->address, INT3);
    entry->is_armed = true;
}

/* Gives a breakpoint to each place that is mapped as code and has none yet. */
static void plant_breakpoints(pid_t thread)
{
    char line[4400], path[4096], modes[5];
    unsigned long start, end, offset;
    sprintf(path, "/proc/%d/maps", thread);
    FILE *maps = fopen(path, "r");
    while (maps && fgets(line, sizeof line, maps)) {
        if (sscanf(line, "%lx-%lx %4s %lx %*s %*s %4095s", &start, &end, modes, &offset, path) != 5 || modes[2] != 'x')
            continue;
        for (struct place *place = places; place < places + place_count; place++) {
            if (place->offset - offset >= end - start || strcmp(place->path, path))
                continue;
            struct breakpoint *entry = breakpoint_at(start + place->offset - offset);
            entry->address = start + place->offset - offset;
            entry->place = place;
            if (place->role == PLAIN || place->role == WATCHED)
                arm(thread, entry);
        }
    }
    if (maps)
        fclose(maps);
}

static unsigned long next_instruction(pid_t thread)
{
    return ptrace(PTRACE_PEEKUSER, thread, offsetof(struct user, regs.rip), 0);
}

static void go_on_at(pid_t thread, unsigned long address)
{
    ptrace(PTRACE_POKEUSER, thread, offsetof(struct user, regs.rip), address);
}

static void wait_for_turn(pid_t thread, int signal)
{
    if (running == thread)
        running = 0;
    queue[queue_tail++ % MOST_THREADS] = (struct turn){thread, signal};
}

static void hold(pid_t thread)
{
    if (running == thread)
        running = 0;
    held = thread, hold_left = HOLD_MICROSECONDS;
}

/* Whether to hold a thread up after a system call. That happens about once to each, among its first calls. */
static bool starts_late(pid_t thread)
{
    static unsigned made[MOST_THREADS];
    return has_holds && !held && made[thread % MOST_THREADS]++ < EARLY_SYSTEM_CALLS && rand() % EARLY_SYSTEM_CALLS == 0;
}

static void start_next_turn(void)
{
    while (!running && queue_head != queue_tail) {
        struct turn next = queue[queue_head++ % MOST_THREADS];
        if (!ptrace(PTRACE_SYSCALL, next.thread, 0, next.signal))
            running = next.thread;
    }
}

/* A thread in a system call may block, so it gives up its turn. It stops again before it is back in its own code. */
static void on_system_call(pid_t thread)
{
    static pid_t mapping_code;
    struct __ptrace_syscall_info call = {0};
    ptrace(PTRACE_GET_SYSCALL_INFO, thread, sizeof call, &call);
    if (call.op != PTRACE_SYSCALL_INFO_ENTRY) {
        if (thread == mapping_code) {
            plant_breakpoints(thread);
            mapping_code = 0;
        }
        if (starts_late(thread))
            hold(thread);
        else
            wait_for_turn(thread, 0);
        return;
    }
    if (!next_copy && call.entry.nr != SYS_execve) {
        make_room_for_copies(thread);
        return;
    }
    if (!is_counting && call.entry.nr == SYS_read && call.entry.args[0] == STDIN_FILENO) {
        is_counting = true;
        plant_breakpoints(thread);
    }
    if (is_counting && call.entry.nr == SYS_mmap && call.entry.args[2] & PROT_EXEC)
        mapping_code = thread;
    else if (thread == running)
        running = 0;
    ptrace(PTRACE_SYSCALL, thread, 0, 0);
}

/* At a function's entry: notes the call, and puts breakpoints on its caller's call and after that. */
static void watch_call(pid_t thread, struct place *place, unsigned long stack)
{
    unsigned long address = ptrace(PTRACE_PEEKDATA, thread, stack, 0);
    struct breakpoint *entry = breakpoint_at(address);
    if (!entry->place || entry->place->role != AFTER_CALL)
        return;
    arm(thread, entry);
    arm(thread, breakpoint_at(address + entry->place->distance));
    /* An earlier call at this depth was unwound, or has jumped here and will share this one's return. */
    size_t index = 0;
    while (index < call_count && (calls[index].place != place || calls[index].stack != stack))
        index++;
    if (index == MOST_CALLS)
        errx(FAILED, "too many calls have not returned");
    calls[index] = (struct call){place, stack, address};
    call_count += index == call_count;
}

/* Counts the calls that have just returned to a breakpoint, and watches the one that begins there. */
static void follow_calls(pid_t thread, struct breakpoint *hit)
{
    unsigned long stack = ptrace(PTRACE_PEEKUSER, thread, offsetof(struct user, regs.rsp), 0);
    for (size_t index = call_count; index--;) {
        struct call *call = &calls[index];
        if (call->stack + 8 == stack) {
            /* The caller runs again. Unless it does so at the return address, the call was unwound. */
            call->place->returned += call->return_address == hit->address;
            *call = calls[--call_count];
        }
    }
    if (hit->place->role == WATCHED)
        watch_call(thread, hit->place, stack);
}

/* Gets a thread past the breakpoint that it has hit. Returns false if it has hit none of ours. */
static bool on_trap(pid_t thread)
{
    struct breakpoint *hit = breakpoint_at(next_instruction(thread) - 1);
    if (!hit->place)
        return false;
    if (call_count || hit->place->role == WATCHED)
        follow_calls(thread, hit);
    if (hit->place->executed + 1 == hit->place->hold_at && !held) {
        hit->place->hold_at = 0;
        go_on_at(thread, hit->address);
        hold(thread);
    } else if (hit->place->length && next_copy && hit->place->executed + 1 < limit) {
        if (!hit->copy)
            make_copy(thread, hit);
        hit->place->executed++;
        go_on_at(thread, hit->copy);
        wait_for_turn(thread, 0);
    } else {
        lifted = hit;
        patch(thread, hit->address, hit->original);
        go_on_at(thread, hit->address);
        ptrace(PTRACE_SINGLESTEP, thread, 0, 0);
    }
    return true;
}

/* If a signal came in place of the step, the thread will hit the breakpoint again, and is counted then. */
static void after_step(pid_t thread, int signal)
{
    struct place *place = lifted->place;
    if (signal == SIGTRAP) {
        place->executed++;
        place->taken += next_instruction(thread) == lifted->address + place->distance;
    }
    if (place->executed < limit)
        patch(thread, lifted->address, INT3);
    lifted = NULL;
    wait_for_turn(thread, signal == SIGTRAP ? 0 : signal);
}

/* Before a signal's handler runs, a thread that is about to run a copy goes back, so that the handler sees no trace. */
static void leave_copy(pid_t thread)
{
    unsigned long address = next_instruction(thread);
    if (address - first_copy >= next_copy - first_copy)
        return;
    struct breakpoint *hit = copied[(address - first_copy) / COPY_SIZE];
    bool has_run = address != hit->copy;
    hit->place->executed -= !has_run;
    go_on_at(thread, has_run ? hit->address + hit->place->length : hit->address);
}

static void on_signal(pid_t thread, int signal)
{
    leave_copy(thread);
    /* A new thread begins with SIGSTOP. */
    wait_for_turn(thread, signal == SIGSTOP ? 0 : signal);
}

static void on_stop(pid_t thread, int signal, int event)
{
    if (event == PTRACE_EVENT_FORK || event == PTRACE_EVENT_VFORK)
        errx(FAILED, "the command has started another process");
    if (event == PTRACE_EVENT_EXEC) {
        memset(table, 0, sizeof table);
        first_copy = next_copy = 0;
        if (is_counting)
            plant_breakpoints(thread);
    }
    if (event)
        ptrace(PTRACE_SYSCALL, thread, 0, 0);
    else if (signal == SYSCALL_STOP)
        on_system_call(thread);
    else if (lifted && thread == running)
        after_step(thread, signal);
    else if (signal != SIGTRAP || !on_trap(thread))
        on_signal(thread, signal);
}

/* Waits for any thread to stop or end. Meanwhile, one that is held up gets its turn when its time is over. */
static pid_t next_event(int *status)
{
    while (held) {
        pid_t thread = waitpid(-1, status, __WALL | WNOHANG);
        if (thread)
            return thread;
        usleep(POLL_MICROSECONDS);
        if ((hold_left -= POLL_MICROSECONDS) <= 0) {
            wait_for_turn(held, 0);
            held = 0;
            start_next_turn();
        }
    }
    return waitpid(-1, status, __WALL);
}

/* Returns the command's wait status. */
static int trace(char **command)
{
    int status, last_status = 0;
    pid_t child = fork();
    if (!child) {
        ptrace(PTRACE_TRACEME, 0, 0, 0);
        raise(SIGSTOP);
        execv(command[0], command);
        err(FAILED, "%s", command[0]);
    }
    waitpid(child, &status, 0);
    long events = PTRACE_O_TRACECLONE | PTRACE_O_TRACEEXEC | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK;
    if (ptrace(PTRACE_SETOPTIONS, child, 0, events | PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL))
        err(FAILED, "cannot trace the command");
    ptrace(PTRACE_SYSCALL, child, 0, 0);
    for (pid_t thread; (thread = next_event(&status)) > 0; start_next_turn()) {
        if (WIFSTOPPED(status))
            on_stop(thread, WSTOPSIG(status), status >> 16);
        else if (thread == child)
            last_status = status;
        if (!WIFSTOPPED(status) && thread == running)
            running = 0, lifted = NULL;
    }
    return last_status;
}

int main(int count, char **arguments)
{
    if (count < 6)
        errx(FAILED, "usage: count_calls PLACES RESULTS LIMIT start|input COMMAND...");
    FILE *input = fopen(arguments[1], "re"), *output = fopen(arguments[2], "we");
    if (!input || !output)
        err(FAILED, "cannot open the places or the results");
    limit = strtoul(arguments[3], NULL, 10);
    is_counting = !strcmp(arguments[4], "start");
    struct place next = {0};
    while (fscanf(input, "%lu %lu %ld %lu %u %ms", &next.offset, &next.length, &next.distance, &next.hold_at,
                  &next.role, &next.path) == 6) {
        if (place_count == MOST_PLACES)
            errx(FAILED, "too many places");
        places[place_count++] = next;
        has_holds |= next.hold_at != 0;
    }
    srand(getpid());
    int status = trace(arguments + 5);
    for (size_t index = 0; index < place_count; index++)
        fprintf(output, "%lu %lu %lu\n", places[index].executed, places[index].taken, places[index].returned);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
