"""Episodes to disk, off the serving path."""
