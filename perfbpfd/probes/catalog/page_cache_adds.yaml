probes:
  page_cache_adds:
    help: Folios added to the page cache by misses, read-ahead and writes, by unit
    hot: true
    tracepoint: filemap:mm_filemap_add_to_page_cache
    labels: [unit]
