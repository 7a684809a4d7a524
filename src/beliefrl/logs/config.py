"""The `data.*` settings: how to read logs, and what they do not say themselves."""

from dataclasses import dataclass, field
from typing import Literal

from beliefrl.settings.values import Count


@dataclass(frozen=True, kw_only=True)
class ColumnNames:
    task: str | None = None
    """The column that names the task, such as a plant's unit."""
    episode: str | None = None
    """The column that names the episode within its task."""
    step: str | None = None
    """The column that orders an episode's rows."""
    time: tuple[str, ...] = ()
    """The time stamp's column, or a date's and a time of day's. It takes the place of `step`."""
    obs: tuple[str, ...] = ()
    """The observation's columns in order, or the stem that they share before their number. Where
    each unit has columns of its own, `{unit}` stands for its name."""
    action: tuple[str, ...] = ()
    """The action's columns, or their stem."""
    reward: str | None = None
    """The column of the reward."""
    next_obs: tuple[str, ...] = ()
    """The next observation's columns, or their stem."""
    terminated: str | None = None
    """The column that is true where an episode ended by itself."""
    truncated: str | None = None
    """The column that is true where an episode was cut off."""
    task_param: tuple[str, ...] = ()
    """The columns that describe the task, or their stem."""
    split: str | None = None
    """The column that says `train` or `test`."""
    quality: tuple[str, ...] = ()
    """A historian's columns that say Good or Bad; by default `Quality`, alone or after a used
    column's name. none takes no column so."""
    tag: str | None = None
    """In a table with a row for each tag and time, the column that names the tag. The other
    settings then name tags."""
    value: str | None = None
    """In such a table, the column of the tag's value."""


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    columns: ColumnNames = field(default_factory=ColumnNames)
    decimal: Literal["auto", "point", "comma"] = "auto"
    """The decimal mark of numbers that are stored as text. The other mark then groups thousands."""
    encoding: str | None = None
    """Of a CSV file that is neither Unicode nor Western European, such as cp1251 or shift_jis."""
    dates: Literal["auto", "day_first", "month_first"] = "auto"
    """How to read 01/02/2026, where no other date shows it."""
    ends: Literal["auto", "terminated", "truncated"] = "auto"
    """Whether episodes ended by themselves or were cut off, where the table does not say."""
    last_row: Literal["auto", "step", "observation"] = "auto"
    """Whether an episode's last row is a step, or holds only the final observation. `auto` takes
    the latter where its action is empty."""
    continuing: bool | None = None
    """Whether the job never ends; none takes it so for a table with times and no episodes."""
    action_row: Literal["same", "next"] = "same"
    """In a table with no episodes: the row of the action that answers a row's observation."""
    window: Count | None = None
    """With no environment: the steps in a window of a continuing job; none takes 100."""
    judge: bool = True
    """Choose the method and its settings by what the logs can support."""
    test_tasks: tuple[str, ...] = ()
    """Names of tasks to hold out from training."""
    episodes_per_trial: Count | None = None
    """With no environment: none takes the logs' own number, or 2, or 4 on a small grid."""
    actions: Literal["auto", "discrete", "continuous"] = "auto"
    """With no environment: `auto` takes whole numbers in a range of up to 32 as discrete."""
    action_low: tuple[float, ...] = ()
    """With no environment: the least action, for all entries or for each; else the least logged."""
    action_high: tuple[float, ...] = ()
    """Like action_low, for the greatest action."""
    observations: Literal["auto", "discrete", "continuous"] = "auto"
    """With no environment: `auto` is continuous, unless the logs store their space or show a
    small grid: whole numbers, discrete actions and at most two rewards."""

    @property
    def about_spaces(self) -> list[str]:
        """Which of the settings that stand in for an environment are given."""
        names = (
            "episodes_per_trial",
            "window",
            "actions",
            "action_low",
            "action_high",
            "observations",
        )
        return [name for name in names if getattr(self, name) != getattr(DataConfig, name)]
