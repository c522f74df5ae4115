"""Starting and ending MPI. Nothing here loads mpi4py until it is called."""

LEFT = "left"  # the exit reason of a process that ended in good order
ABORTED = "aborted the job"  # begins the exit reason of one that nobody is to outlive
