"""The commands that need the server, one a module. Each imports what is heavy only when it runs."""
