"""What a study records, and the folder that keeps it."""
