"""One module per command, with `add_flags` and `run`. Its docstring is the help text."""
