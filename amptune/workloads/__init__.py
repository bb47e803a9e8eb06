"""One protocol (`Workload`) and its three kinds. Nothing outside this package knows a framework."""
