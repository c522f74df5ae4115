"""Moving bytes between processes, and waiting for them."""
