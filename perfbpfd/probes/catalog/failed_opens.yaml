probes:
  failed_opens:
    help: Files that could not be opened, by error and unit
    hot: true
    # From -512 down are the codes that ask for the call to be restarted.
    any:
      - function: [do_sys_openat2, do_handle_open, io_openat2]
        # io_uring leaves its result in the request, unless it will try again.
        filter: >-
          function != io_openat2 || errno(retval) != EAGAIN,
          (exit(args.req.cqe.res) if function == io_openat2 else retval) < 0, retval > -512
        labels:
          error: errno(exit(args.req.cqe.res) if function == io_openat2 else retval)
      - function: do_sys_openat2
        filter: retval < 0, retval > -512
    labels:
      error: errno(retval)
      unit: unit
