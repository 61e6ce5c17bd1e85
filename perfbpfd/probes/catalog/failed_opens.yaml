probes:
  failed_opens:
    help: Files that could not be opened, by error and unit
    hot: true
    syscall: [openat, openat2]
    # From -512 down are the codes that ask for the call to be restarted.
    filter: retval < 0, retval > -512
    labels:
      error: errno(retval)
      unit: unit
