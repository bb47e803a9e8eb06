"""Loss terms by name or glob."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from math import prod


def names_term(pattern: str, term: str) -> bool:
    return pattern == term or fnmatchcase(term, pattern)


def weight_of(weights: Mapping[str, float], term: str) -> float:
    """The multiplier on a loss term: the product of every entry that names it."""
    return prod((value for pattern, value in weights.items() if names_term(pattern, term)), start=1.0)
