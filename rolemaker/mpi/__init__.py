"""Starting and ending MPI. Nothing here loads mpi4py until it is called."""

LEFT = "left"  # the fate of a process that ended in good order
