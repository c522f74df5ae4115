"""What a job is: its plan, the layouts that make one, and the names of its processes."""
