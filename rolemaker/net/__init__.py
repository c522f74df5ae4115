"""Sockets: addresses, a small server, and proving that a peer knows the secret."""
