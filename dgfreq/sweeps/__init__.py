"""Many runs: planning them, knowing their state, and running them here or on SLURM."""
