"""Groups and their collectives, over shared memory within a host and MPI between hosts."""
