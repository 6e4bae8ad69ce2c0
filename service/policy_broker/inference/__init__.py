"""The model contract and batching. Knows arrays, and nothing of players."""
