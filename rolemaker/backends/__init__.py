"""The data paths of collectives: shared memory, MPI, and the two together."""
