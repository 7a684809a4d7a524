"""Looking for mistakes in a family before training on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from beliefrl.agents.defaults import run_defaults
from beliefrl.collection import host
from beliefrl.core.method import RunConfig
from beliefrl.envs.compiled import describe
from beliefrl.envs.compiled.as_host import as_family
from beliefrl.envs.compiled.base import CompiledEnv
from beliefrl.envs.host.checks import THOROUGH
from beliefrl.envs.host.family import as_task_family
from beliefrl.envs.host.findings import Finding
from beliefrl.envs.host.pool import examine_family
from beliefrl.envs.registry import find_env
from beliefrl.errors import BeliefRLError
from beliefrl.jax_options import with_our_options
from beliefrl.settings.files import gather_settings
from beliefrl.settings.tree import override, section
from beliefrl.store.folder import PathLike
from beliefrl.training.memory_limits import require_room_for_batch
from beliefrl.training.setup import host_options

_SLOW_STEPS_PER_SECOND = 500
"""Below this, a step costs more than twice the off-policy learner's work on it."""


@dataclass(frozen=True)
class EnvCheck:
    mistakes: tuple[str, ...]
    warnings: tuple[str, ...]
    steps_per_second: float | None = field(default=None, compare=False)
    """The bare rate of a Python environment's `step`, on one core and with random actions."""

    @property
    def advice(self) -> str | None:
        """Which method suits the simulator's speed, if the usual one does not."""
        if self.steps_per_second is None or self.steps_per_second >= _SLOW_STEPS_PER_SECOND:
            return None
        hours = 1e6 / self.steps_per_second / 3600
        return (
            f"A million steps would take {hours:,.1f} hours on one core. Try rl2-off-policy, "
            "which does more with each step, or more run.workers."
        )

    def __str__(self) -> str:
        lines = [f"Mistake: {text}" for text in self.mistakes]
        lines += [f"Warning: {text}" for text in self.warnings]
        lines += [f"Advice: {self.advice}"] * bool(self.advice)
        return "\n".join(lines if self.mistakes else [*lines, "No mistakes found."])


@with_our_options
def check_env(env: Any, *, config: Mapping[str, Any] | PathLike | None = None) -> EnvCheck:
    """Play random actions on several of a family's tasks, and say what is wrong with it.

    Args:
        env: Anything that `train` takes as its environment.
        config: Its `env.*` settings, and the `run.*` settings that training will have, as a dict
            or a TOML file.
    """
    settings = gather_settings(config)
    run = override(RunConfig(), of_run := section(settings, "run."), "run.")
    own = {name: value for name, value in settings.items() if not name.startswith("run.")}
    family: Any = override(find_env(env), own, "env.")
    compiled = isinstance(family, CompiledEnv)
    if compiled:
        describe.check(family)
    tasks = as_family(family) if compiled else as_task_family(family)
    findings, in_worker = [], run.workers != 0 and not compiled
    rate = None
    try:
        examination, vectors = examine_family(tasks, THOROUGH, run.env_timeout, in_worker)
        findings += examination.findings
        rate = None if compiled else 1 / examination.step_seconds
        if examination.max_episode_steps is not None:
            spec = host.describe(tasks, host_options(run), examination, vectors)
            require_room_for_batch(spec, override(run_defaults(spec), of_run, "run."))
    except BeliefRLError as error:
        findings.append(Finding("fatal", str(error)))
    return EnvCheck(
        tuple(finding.message for finding in findings if finding.severity != "warning"),
        tuple(finding.message for finding in findings if finding.severity == "warning"),
        rate,
    )
