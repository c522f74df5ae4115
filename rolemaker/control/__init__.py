"""Waiting, messages between processes, who is where, and how a job ends."""
