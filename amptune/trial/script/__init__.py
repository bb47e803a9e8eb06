"""A trial of a script, whose loop is its own."""
