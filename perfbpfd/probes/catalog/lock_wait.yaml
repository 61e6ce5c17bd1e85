probes:
  lock_wait:
    help: Time that threads sleep for a mutex or an rwlock that another holds, by unit and with their stacks
    hot: true
    # A lock is told from an idle wait by what its futex holds. `args.val` is the value that the thread expects there.
    any:
      - syscall: futex
        # 1. The operation is WAIT, WAIT_BITSET, LOCK_PI or LOCK_PI2, and the thread has slept.
        # 2. A contended lock of glibc or Rust holds 2 or 3. One of musl or OpenMP, or a robust one, has its top bit
        #    set. Rust's parked threads and musl's semaphores have that too, with all or none of the other bits. Among
        #    those with all, Rust waits with WAIT_BITSET, and a semaphore has a number of waiters and then the flags
        #    of its operation. An rwlock of musl has the opposite flags there.
        # 3. A counter, as in a barrier or a condition variable, passes 2 and 3 too, but has grown when its waiter is
        #    woken. Of locks, only an rwlock that a writer holds can go from 2 to 3.
        # 4. A WAIT_BITSET that was not woken may be such a counter's timeout. A mutex then has an owner and a user
        #    after the futex, and an rwlock has the bit of a writer before it.
        # 5. glibc's pthread_join waits on a shared futex until a thread's id becomes 0. That id can be 2 or 3 only in
        #    the first two processes of a PID namespace.
        # 6. musl waits for 2 in pthread_join, inside a struct that begins with its own address, and for a condition
        #    variable, on the waiter's own stack.
        filter: >-
          args.op & 0x7f == 0 || args.op & 0x7f == 9 || args.op & 0x7f == 6 || args.op & 0x7f == 13,
          errno(retval) != EAGAIN,

          args.op & 4 || args.val == 2 || args.val == 3 || args.val > 0x80000000,
          args.val != 0xffffffff || args.op & 0x7f == 0,
          args.val != 0xffffffff || args.uaddr[2] != args.op || (args.uaddr[1] - 1).as(u32) >= 0x400000,

          args.val >> 1 != 1 || exit(args.uaddr[0]) <= args.val
          || (args.uaddr[1] & 1 & ((args.uaddr - 8).as(u32 *)[0] >> 1) if exit(args.uaddr[0]) == 3 else 0) == 1,

          args.val >> 1 != 1 || retval == 0 || args.op & 0x7f != 9
          || (args.uaddr[3] if (args.uaddr[2] - 1).as(u32) < 0x400000 else 0) != 0
          || (args.uaddr[1] & 1 & ((args.uaddr - 8).as(u32 *)[0] >> 1) if args.uaddr & 0xfff >= 8 else 0) == 1
          || (args.val & 1 & ((args.uaddr - 12).as(u32 *)[0] >> 1) if args.uaddr & 0xfff >= 12 else 0) == 1,

          args.val >> 1 != 1 || args.op != 0x109 || exit(args.uaddr[0]) != 0
          || (task.group_leader.thread_pid.numbers.as(upid *) + task.thread_pid.level * 16).as(upid).nr > 2,

          args.val != 2 || ((args.uaddr - 56).as(u64 *)[0] if args.uaddr & 0xfff >= 56 else 0) != args.uaddr - 56,
          args.val != 2 || ((args.uaddr - 40).as(u64 *)[0] if args.uaddr & 0xfff >= 40 else 0) != args.uaddr - 40,
          args.val != 2 || args.uaddr & 7 == 0 || (args.uaddr - registers.sp).as(u64) > 512
    labels: [unit]
    latency:
      buckets: [10us, 100us, 1ms, 10ms, 100ms, 1s, 10s, 1m]
      max_pending: 65536
    profile: [user]
    expire: 1h
