probes:
  heap:
    help: Blocks that a program has allocated since it was hooked and has not freed, with the stacks that asked for them
    hot: true
    needs_only: true
    # A new process gets these in order. Those that also end a block come first, so that no end is missed meanwhile.
    # The C library's reallocarray and C++'s new go through these; only jemalloc has a new of its own.
    uretprobe:
      - libc:realloc
      - libjemalloc:realloc if present
      - libjemalloc:rallocx if present
      - libc:malloc
      - libc:calloc
      - libc:posix_memalign
      - libc:aligned_alloc
      - libc:memalign
      - libc:valloc
      - libc:pvalloc if present
      - libc:mmap
      - libjemalloc:malloc if present
      - libjemalloc:mallocx if present
      - libjemalloc:calloc if present
      - libjemalloc:posix_memalign if present
      - libjemalloc:aligned_alloc if present
      - libjemalloc:memalign if present
      - libjemalloc:valloc if present
      - libjemalloc:_Zn[wa]m* if present
    # Not mmap, which some signal handlers call: a return probe on their own stack can make the kernel kill the program.
    never_unwind: [malloc, calloc, realloc, posix_memalign, aligned_alloc, memalign, valloc, pvalloc, mallocx, rallocx]
    # musl's mmap has no return instruction of its own for a breakpoint.
    unsafe_returns: [mmap]
    outermost: true
    gap_if_present:
      [program:malloc, program:je_malloc, program:_rjem_malloc, program:runtime.mallocgc, "lib*alloc*:malloc"]
    # 1. The call has succeeded. Only posix_memalign returns 0 for that.
    # 2. Python has its small objects in arenas, which it maps by itself: private, anonymous, of 1 MiB or 256 KiB.
    filter: >-
      (retval.as(int) if function == posix_memalign else 0 if retval.as(s64) > 0 else 1) == 0,

      function != mmap || arg1.as(u64) == 0x100000 || arg1.as(u64) == 0x40000,
      function != mmap || arg3.as(int) == 0x22,
      function != mmap || arg2.as(int) == 3
    labels: [unit]
    outstanding:
      key:
        - pid
        - exit(arg0.as(u64 *)[0]) if function == posix_memalign else retval.as(u64)
      value: >-
        (arg0 * arg1 if function == calloc else arg2 if function == posix_memalign
        else arg1 if function == realloc else arg1 if function == rallocx else arg1 if function == mmap
        else arg1 if function == aligned_alloc else arg1 if function == memalign else arg0).as(u64)
      unit: bytes
      # A realloc that fails leaves its block, but one to a size of 0 may free it and return nothing.
      replaces:
        - pid
        - >-
          (arg0.as(u64) if retval.as(u64) != 0 else arg0.as(u64) if arg1.as(u64) == 0 else 0) if function == realloc
          else (arg0.as(u64) if retval.as(u64) != 0 else 0) if function == rallocx else 0
      until:
        uprobe:
          - libc:free
          - libc:munmap
          - libc:mremap
          - libjemalloc:free if present
          - libjemalloc:dallocx if present
          - libjemalloc:sdallocx if present
          - libjemalloc:free_*sized if present
          - libjemalloc:_Zd[la]Pv* if present
        when: arg0.as(u64) != 0
        key: [pid, arg0.as(u64)]
      max_pending: 1048576
    profile: [user]
