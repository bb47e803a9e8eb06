"""The jobs of a script. It can be started only once in a process, so each job is one run of it."""
