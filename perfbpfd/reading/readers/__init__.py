"""Turning kernel memory into totals: series, books, pending calls, tables and rings."""
