"""The fp32 twin, the operator tracer, and the search for the smallest allowlist."""
