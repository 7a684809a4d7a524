"""POPGym's tests of memory (Morad et al., 2023). A trial is one episode, as in its tables."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import gymnasium

from beliefrl.envs.host.family import Recipe, TaskFamily
from beliefrl.errors import UsageError, unknown_name
from beliefrl.importing import import_extra
from beliefrl.settings.tree import NOT_A_SETTING
from beliefrl.settings.values import Count

PREFIX = "popgym:"


@dataclass(frozen=True)
class PopGym(Recipe):
    """Any POPGym id, such as CountRecallEasy. Each reset draws all that is hidden anew."""

    name: str = field(metadata=NOT_A_SETTING)
    episodes_per_trial: Count = 1
    """Episodes in a trial. They have nothing in common."""
    max_episode_steps: Count | None = None
    """The time limit; none takes POPGym's own."""

    extra: ClassVar[str] = "popgym"

    def family(self) -> TaskFamily:
        env = _make(self.name)
        own = getattr(env, "max_episode_length", None) or getattr(env, "episode_length", None)
        if own is None and hasattr(env, "deck"):
            own = env.deck.num_cards - 1
        if own is None and self.max_episode_steps is None:
            raise UsageError(f"{self.name} declares no time limit. Set env.max_episode_steps.")
        return TaskFamily(
            partial(_make, self.name),
            train_tasks=[None],
            set_task=_keep,
            episodes_per_trial=self.episodes_per_trial,
            max_episode_steps=self.max_episode_steps or own,
        )


def _make(name: str, task: None = None) -> Any:
    import_extra("popgym", "popgym")
    known = {_short(x): x for x in gymnasium.registry if x.startswith("popgym-")}
    if _short(name) not in known:
        raise unknown_name("POPGym environment", name, known)
    return gymnasium.make(known[_short(name)], disable_env_checker=True).unwrapped


def _short(name: str) -> str:
    return name.removeprefix("popgym-").removesuffix("-v0")


def _keep(env: Any, task: None) -> None:
    """There is no task outside the reset, so a used environment serves."""
