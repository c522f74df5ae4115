from mpi4py import MPI

world = MPI.COMM_WORLD
print("RESULT", world.allreduce(world.rank + 1))
