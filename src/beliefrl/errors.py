"""Errors whose message is meant for the user; the command line prints them without a traceback."""

import difflib
import sys
from collections.abc import Iterable


class BeliefRLError(Exception):
    """Base of every error that beliefrl raises on purpose."""


class UsageError(BeliefRLError, ValueError):
    """A wrong name, setting, file or call."""


class TrainingError(BeliefRLError, RuntimeError):
    """Work that was correctly asked for could not go on."""


class EnvironmentFailure(TrainingError):
    """The user's environment raised, hung, died or gave a value that cannot be used."""


def warn(*messages: str) -> None:
    for message in messages:
        print(f"Warning: {message}", file=sys.stderr)


def unknown_name(kind: str, name: str, known: Iterable[str], list_all: bool = False) -> UsageError:
    """The error for a name that does not exist, with the nearest one that does."""
    names = list(known)
    nearest = [other for other in names if other.endswith(f".{name}")]
    nearest = nearest or difflib.get_close_matches(name.lower(), names, n=1)
    message = f"Unknown {kind} {name!r}."
    if nearest:
        message += f" Did you mean {' or '.join(map(repr, nearest))}?"
    if names and (list_all or len(names) <= 16 or not nearest):
        message += f" Choose from: {', '.join(names)}."
    return UsageError(message)
