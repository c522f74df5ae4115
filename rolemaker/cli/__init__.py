"""The ``rolemaker`` command: argument parsing and printing."""
