"""Timing collectives, for ``rolemaker bench`` and the scripts in benchmarks/."""
