# Paths, reductions, sorting, strings and errors.
[range(12) | {id: ., kind: (["a", "b", "c"][. % 3]), size: (. * 1.5 | floor)}]
| (group_by(.kind) | map({(.[0].kind): (map(.size) | add)}) | add),
  (.[2:4] | del(.[0].id) | tojson | ., fromjson, @base64),
  (reduce .[] as {$size} (0; . + $size) | "sum \(.)" | ltrimstr("s") | split(" ")),
  (try error("thrown") catch .),
  (.[0] | .size |= . + 1 | to_entries | sort_by(.key) | map(.value) | @csv)
