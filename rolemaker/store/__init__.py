"""Key-value stores through which processes meet. Values are bytes, and are never unpickled."""
