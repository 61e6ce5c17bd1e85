probes:
  page_cache_adds:
    help: Folios added to the page cache of files on storage by misses, read-ahead and writes, by unit
    hot: true
    rawtracepoint: mm_filemap_add_to_page_cache
    labels: [unit]
