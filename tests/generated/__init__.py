"""Small workloads drawn from a seed: healthy crossings of common parts, and the same with one fault planted."""
