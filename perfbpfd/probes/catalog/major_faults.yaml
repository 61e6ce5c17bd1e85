probes:
  major_faults:
    help: Page faults that had to wait for storage, by unit
    # The kernel's pgmajfault grows in these: for a file, for swap, and for shared memory. Unlike the software event,
    # they also run when the kernel faults a page in ahead, as for mlock.
    any:
      - {function: [filemap_fault, do_swap_page, shmem_fault], filter: retval & VM_FAULT_MAJOR}
    labels: [unit]
