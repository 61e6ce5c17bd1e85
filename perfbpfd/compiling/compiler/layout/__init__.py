"""The second pass: from a typed tree to the structs, the filter's table, the maps, and the arena's description."""
