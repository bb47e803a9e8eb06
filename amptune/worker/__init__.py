"""The child process: takes one job (inspect, trial, emit, verify) and leaves its reply in a folder."""
