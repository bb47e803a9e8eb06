"""The one exception that users are meant to see."""

from collections.abc import Iterable
from difflib import get_close_matches


class AmptuneError(ValueError):
    """Bad input or a bad environment. The message names the cause and the fix (exit status 2)."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return "did you mean ...?" for a near miss, and otherwise list the choices."""
    choices = list(known)
    close = get_close_matches(word, choices, n=1) or get_close_matches(word.lower(), choices, n=1)
    if close:
        return f"did you mean {close[0]!r}?"
    return "choose from " + ", ".join(choices[:12]) + (", ..." if len(choices) > 12 else "")
