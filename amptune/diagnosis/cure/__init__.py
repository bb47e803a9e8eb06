"""Find the fewest fp32 regions with which the failing steps pass."""
