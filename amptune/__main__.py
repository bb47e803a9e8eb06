"""`python -m amptune` is the `amptune` command."""

from amptune.cli import main

main()
