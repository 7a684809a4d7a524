"""Progress on standard error: a bar on a terminal, a line for each evaluation elsewhere."""

from collections.abc import Sequence
from datetime import timedelta

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from beliefrl.evaluation.findings import Comparison
from beliefrl.evaluation.from_logs import LoggedEstimate
from beliefrl.text import with_margin


class Display:
    def __init__(
        self, title: str, frames: int, total: int, shown: bool, note: str = "compiling"
    ) -> None:
        self._console = Console(
            stderr=True, quiet=not shown, highlight=False, soft_wrap=True, emoji=False
        )
        self._live = shown and self._console.is_terminal
        self._title, self._total = title, total
        self._bar = Progress(
            TextColumn(escape(title).replace("{", "{{").replace("}", "}}")),
            BarColumn(bar_width=None),
            TextColumn("{task.percentage:3.0f}% {task.description}"),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=self._console,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task(note, total=total, completed=frames)

    def __enter__(self) -> "Display":
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *details: object) -> None:
        if self._live:
            self._bar.stop()

    def announce(self) -> None:
        """Say the title where no bar shows it."""
        self.tell(self._title)

    def tell(self, message: str) -> None:
        """Where no bar shows the progress."""
        if not self._live:
            self.say(message)

    def advance(self, done: float, total: int | None = None) -> None:
        self._total = total or self._total
        self._bar.update(self._task, completed=done, total=total)

    def forget_speed(self) -> None:
        """After a compilation, which says nothing of the time left."""
        started = (task := self._bar.tasks[0]).start_time
        self._bar.reset(self._task, completed=int(task.completed))
        task.start_time = started

    def describe(self, note: str) -> None:
        self._bar.update(self._task, description=note)

    def evaluated(
        self,
        frames: int,
        trial_return: float | None,
        baselines: Sequence[Comparison] = (),
        estimate: LoggedEstimate | None = None,
    ) -> None:
        result = "no return measured" if trial_return is None else f"return {trial_return:.5g}"
        if estimate is not None:
            result = "estimated lead on the logger {:+.3g} ({:+.3g} to {:+.3g})".format(
                *estimate.lead
            )
        for each in baselines:
            lead = with_margin(each.difference, each.difference_interval[0])
            result += f", {lead} against {each.name}"
        self.describe(escape(result))
        seconds = self._bar.tasks[0].time_remaining if frames < self._total else None
        left = "" if seconds is None else f" ({timedelta(seconds=round(seconds))} left)"
        self.tell(f"{self._title}: {frames:,} of {self._total:,} frames, {result}{left}")

    def say(self, message: str) -> None:
        self._console.print(message, markup=False)
