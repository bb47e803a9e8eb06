"""Watch a step one operator at a time."""
