"""The gRPC port that Unity dials, as the broker and the relay both run it: one thread, one completion queue."""
