"""Text files that need only PyYAML: forgiving reads, atomic writes, and the allowlist."""
