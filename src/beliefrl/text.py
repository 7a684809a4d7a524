"""Tables and numbers as plain text."""

from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str]], to_left: Sequence[bool] | None = None) -> str:
    """`to_left` says of each column whether it keeps to the left; by default all do."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust if left else str.rjust for left in to_left or [True] * len(widths)]
    lines = (
        "  ".join(pad(text, width) for pad, text, width in zip(pads, row, widths, strict=True))
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def with_margin(value: float, low: float) -> str:
    """A signed mean, and how far its interval reaches below it, to two digits."""
    return f"{value:+.4g} ± {float(f'{value - low:.2g}'):g}"
