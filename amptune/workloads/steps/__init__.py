"""The sources of steps: a Task, and a file that the guard saved."""
