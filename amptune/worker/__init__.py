"""The child process: takes one job (read, inspect, trial, emit, verify) and leaves its reply in a folder."""
