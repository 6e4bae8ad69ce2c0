"""The commands that need no Torch, one a module. Each imports what is heavy only when it runs."""
