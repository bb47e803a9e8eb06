"""Where a job runs, on this machine or on Slurm, and how it is watched."""
