"""Rewards as formulas over a table's columns, such as `-abs(set_point - speed)`."""

import re
import unicodedata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from beliefrl.compiling import compile_program
from beliefrl.errors import UsageError
from beliefrl.logs.columns import listed
from beliefrl.logs.rewards import Paid, Relabel
from beliefrl.settings.expressions import CONSTANTS, evaluate, parse, scalar

_ROWS = 1 << 14


def is_formula(reward: Any) -> bool:
    return isinstance(reward, str) and not re.fullmatch(r".*:[^\[\]()]*", reward)


def from_formula(text: str, names: dict[str, list[str]]) -> Relabel:
    """A column's name has `_` for all but letters and digits, and `next_` before it for its value
    after the step."""
    observed, acted = ([_identifier(x) for x in names[role]] for role in ("obs", "action"))

    def pay(obs: Any, action: Any, next_obs: Any) -> Any:
        scope: dict[str, Any] = {f"next_{name}": next_obs[at] for at, name in enumerate(observed)}
        for group, vector in ((observed, obs), (acted, action)):
            scope |= {name: vector[at] for at, name in enumerate(group)}
        scope = CONSTANTS | {"obs": obs, "action": action, "next_obs": next_obs} | scope
        # Two columns that differ only by a symbol would get one name.
        for name in (x for x in observed + acted if (observed + acted).count(x) > 1):
            scope = {k: x for k, x in scope.items() if k not in (name, f"next_{name}")}
        if later := {f"next_{x}" for x in acted} & set(re.findall(r"\w+", text)) - scope.keys():
            raise ValueError(
                f"It cannot read {min(later)}. To calm an action, give --policy.max-change."
            )
        return jnp.asarray(scalar(evaluate(node, scope, jnp), node), jnp.float32)

    try:
        node = parse(text, example=f"-abs(next_{observed[0]} - 1.5) - 0.1 * {acted[0]}**2")
        jax.eval_shape(pay, *(np.zeros(len(x), "f4") for x in (observed, acted, observed)))
    except ValueError as error:
        raise UsageError(
            f"The reward {text!r} is neither file.py:name nor a formula of the columns. {error} "
            f"The signals are {listed(observed)}, also with next_ before them, and the actions are "
            f"{listed(acted)}."
        ) from None
    program = compile_program(jax.vmap(pay))

    def relabel(task_ids: Any, steps: Any) -> Paid:
        rewards = np.empty(len(task_ids), np.float32)
        for start in range(0, len(rewards), _ROWS):
            # Always as many rows, so that it compiles once.
            rows = np.minimum(np.arange(start, start + _ROWS), len(rewards) - 1)
            paid = program(
                steps.observation[rows], steps.action[rows], steps.next_observation[rows]
            )
            rewards[rows] = paid
        return Paid(rewards, None)

    return relabel


def _identifier(name: str) -> str:
    name = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", name)).strip("_")
    return name if name.isidentifier() else f"_{name}"
