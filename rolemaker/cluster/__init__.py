"""What launchers say about a process through its environment."""
