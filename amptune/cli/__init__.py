"""Arguments and terminal output, nothing else."""

from amptune.cli import interrupts

__all__ = ["main"]


def main() -> None:
    interrupts.exit_at_once()  # before the slow imports
    from amptune.cli import app

    app.main()
