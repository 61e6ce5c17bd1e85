"""The first pass: from a spec and its sites to a typed tree. Every type error is raised here."""
