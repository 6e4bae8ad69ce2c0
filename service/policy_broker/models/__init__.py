"""Finding and watching model files, and lowering them to Torch."""
