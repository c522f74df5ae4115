"""Run a function on real ranks, from an ordinary test."""

from rolemaker.testing.runner import run

__all__ = ["run"]
