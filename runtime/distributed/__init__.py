"""Several processes as the ranks of one job, on the user's MPI."""
