"""Timings of everything else that users call. Each function gives one table."""
