"""Starting and ending MPI. Nothing here loads mpi4py until it is called."""

LEFT = "left"  # the exit reason of a process that ended in good order
