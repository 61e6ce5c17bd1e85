probes:
  open_descriptors:
    help: File descriptors that processes have opened since the probe began and have not closed, by unit and program
    hot: true
    # Each new descriptor passes fd_install, but for those of dup2 and dup3. One of these may replace an open one.
    # A thread may have left its process's table for one of its own. The first thread has none once it has ended.
    any:
      - function: [fd_install, do_dup2]
        filter: &in_own_table task.files == task.group_leader.files || task.group_leader.files == 0
    labels: [unit, comm]
    outstanding:
      key: [pid, args.fd]
      until:
        when: *in_own_table
        # close, close_range and io_uring all take a descriptor out of its table here.
        any:
          - {function: file_close_fd_locked}
          - {function: pick_file}
