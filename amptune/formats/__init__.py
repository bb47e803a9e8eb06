"""Text files, without the heavy dependencies: forgiving reads, atomic writes, and the allowlist."""
