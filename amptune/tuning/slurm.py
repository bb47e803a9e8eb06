"""The old home of the Slurm launcher, which programs may still import."""

from amptune.launch.slurm import SlurmLauncher as SlurmLauncher
