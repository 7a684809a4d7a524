"""Standard output holds only results. What an environment or a teacher prints goes to stderr."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from beliefrl.errors import TrainingError


def print_result(result: object) -> None:
    try:
        print(result, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise TrainingError(f"Cannot write the result: {error.strerror}.") from error


@contextmanager
def own_standard_output() -> Iterator[None]:
    """Points descriptor 1 at stderr for good, since compiled code prints there, even at exit."""
    if (first := sys.__stdout__) is None or sys.stdout is not first or sys.stderr is None:
        yield
        return
    # A name in another script must not stop a result from being printed.
    sys.stdout = os.fdopen(os.dup(1), "w", 1, first.encoding, "backslashreplace")
    os.dup2(2, 1)
    try:
        yield
    finally:
        with suppress(OSError):
            sys.stdout.close()
        sys.stdout = sys.stderr
