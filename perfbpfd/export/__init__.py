"""The ledger, the exposition formats, HTTP, and the output of events."""
