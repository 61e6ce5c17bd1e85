probes:
  page_cache_reads:
    help: Reads through the page cache and their data, by whether they asked storage for anything, and by unit
    hot: true
    # The task's count of bytes fetched from storage is the one that /proc/PID/io shows. FUSE, whose magic number this
    # is, does not keep that count, so there a read is a miss if it has slept.
    # A call of io_uring's that only starts the fetch returns an error.
    any:
      - function: [filemap_read, filemap_splice_read, shmem_file_read_iter, shmem_file_splice_read]
        filter: retval > 0 || exit(task.ioac.read_bytes) != task.ioac.read_bytes
        labels:
          result: >-
            "miss" if exit(task.ioac.read_bytes) != task.ioac.read_bytes else "hit" if exit(task.nvcsw) == task.nvcsw
            else "miss" if (
              args.iocb.ki_filp if function == filemap_read else args.in if function == filemap_splice_read
              else args.iocb.ki_filp if function == shmem_file_read_iter else args.in
            ).f_inode.i_sb.s_magic == 0x65735546 else "hit"
          unit: unit
      # Before Linux 6.5, splice goes through these too.
      - function: [filemap_read, shmem_file_read_iter]
        filter: retval > 0 || exit(task.ioac.read_bytes) != task.ioac.read_bytes
        labels:
          result: >-
            "miss" if exit(task.ioac.read_bytes) != task.ioac.read_bytes else "hit" if exit(task.nvcsw) == task.nvcsw
            else "miss" if args.iocb.ki_filp.f_inode.i_sb.s_magic == 0x65735546 else "hit"
          unit: unit
    metrics:
      calls:
        help: Reads through the page cache, by whether they asked storage for anything, and by unit
      returned:
        help: Data that reads through the page cache returned
        sum: {value: retval if retval > 0 else 0, unit: bytes}
      fetched:
        help: Data that reads through the page cache fetched from storage, with read-ahead
        sum: {value: exit(task.ioac.read_bytes) - task.ioac.read_bytes, unit: bytes}
