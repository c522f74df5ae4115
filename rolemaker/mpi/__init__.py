"""Starting and ending MPI. Nothing here loads mpi4py until it is called."""

LEFT = "left"  # the exit reason of a process that ended in good order
ABORTED = "aborted the job"  # starts the exit reason of a process that ends the whole job
