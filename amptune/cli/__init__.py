"""Arguments and terminal output, nothing else."""

from amptune.cli.app import main

__all__ = ["main"]
