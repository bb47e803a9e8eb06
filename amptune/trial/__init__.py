"""One short training: probe, train, watch, explain, and go again."""
