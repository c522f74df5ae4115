"""Starting and ending MPI. Nothing here loads mpi4py until it is called."""
