"""A process's context in a job, its calls in progress, and its end."""
