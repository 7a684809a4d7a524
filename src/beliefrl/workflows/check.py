"""Looking for mistakes in a family before training on it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from beliefrl.envs.compiled import describe
from beliefrl.envs.compiled.as_host import as_family
from beliefrl.envs.compiled.base import CompiledEnv
from beliefrl.envs.host.family import as_task_family
from beliefrl.envs.host.pool import examine_family
from beliefrl.envs.registry import find_env
from beliefrl.errors import EnvironmentFailure
from beliefrl.methods.base import RunConfig
from beliefrl.settings.tree import dotted, override, section

_TASKS, _STEPS = 16, 400


@dataclass(frozen=True)
class EnvCheck:
    mistakes: tuple[str, ...]
    warnings: tuple[str, ...]

    def __str__(self) -> str:
        lines = [f"Mistake: {text}" for text in self.mistakes]
        lines += [f"Warning: {text}" for text in self.warnings]
        return "\n".join(lines if self.mistakes else [*lines, "No mistakes found."])


def check_env(env: Any, *, config: Mapping[str, Any] | None = None) -> EnvCheck:
    """Play random actions on several of a family's tasks, and say what is wrong with it.

    Args:
        env: Anything that `train` takes as its environment.
        config: Its `env.*` settings, and `run.env_timeout` and `run.workers`.
    """
    settings = dotted(config or {})
    run = override(RunConfig(), section(settings, "run."), "run.")
    own = {name: value for name, value in settings.items() if not name.startswith("run.")}
    family: Any = override(find_env(env), own, "env.")
    in_worker = run.workers != 0
    if isinstance(family, CompiledEnv):
        describe.check(family)
        family, in_worker = as_family(family), False
    try:
        findings = examine_family(
            as_task_family(family), _TASKS, _STEPS, run.env_timeout, in_worker
        )[0].findings
    except EnvironmentFailure as error:
        return EnvCheck((str(error),), ())
    return EnvCheck(
        tuple(finding.message for finding in findings if finding.severity != "warning"),
        tuple(finding.message for finding in findings if finding.severity == "warning"),
    )
