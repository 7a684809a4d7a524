"""Fitting a run to what it starts from: its logs, or another run's agent."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from beliefrl.envs.spec import Spec
from beliefrl.logs.formulas import is_formula
from beliefrl.logs.opening import Opened, Reward, has_function
from beliefrl.methods.registry import find_method, is_tuned, preset_settings
from beliefrl.settings.tree import flatten

_JUDGED = ("borel", "hindsight")
SLOWER_BELIEF, _QUIETER = 0.01, 1.0
# The belief's loss moves the memory that the policy reads, and is what harms a good agent most.
_GENTLER = {
    "ppo.learning_rate": 0.25,
    "ppo.entropy_weight": 0.25,
    "belief.learning_rate": SLOWER_BELIEF,
}


class Choice(NamedTuple):
    method: str
    settings: dict[str, Any]
    """These override the defaults, and the user's override these."""
    reasons: list[str]
    warnings: list[str]


def choose(
    method: str,
    preset: str,
    env_name: str | None,
    given: Mapping[str, Any],
    opened: Opened,
    reward: Reward,
) -> Choice:
    """`borel` hands the logs of one controller to `hindsight`, unless it was given settings that
    only it has."""
    if method not in _JUDGED or preset not in ("default", "none") or not opened.config.judge:
        return Choice(method, {}, [], [])
    # Only now, so that online runs do not wait for scikit-learn.
    from beliefrl.logs.advice import advise

    advice, spec = advise(opened.logs, opened.spec), opened.spec
    foreign = sorted(given.keys() - flatten(find_method("hindsight").defaults(spec)).keys())
    if method == "hindsight" or (advice.one_controller and not foreign):
        settings = dict(advice.for_hindsight)
        if settings.get("model.frames") == 0:
            settings["run.frames"] = find_method("hindsight").defaults(spec).run.frames // 2
        if any(x.startswith(("model.", "imitation.", "improvement.")) for x in given):
            settings = {name: x for name, x in settings.items() if not name.startswith("law.")}
        if "law.gains" in settings:
            settings |= {"run.frames": 1, "run.evaluations": 1}
        if (settings | dict(given)).get("improvement.dither"):
            settings["run.default_agent"] = "best"
        handed = ["These logs show one controller at work, so hindsight learns from them."]
        reasons = advice.reasons if advice.one_controller else []
        return Choice("hindsight", settings, handed * (method == "borel") + reasons, [])
    settings = dict(advice.for_borel)
    if advice.one_controller:
        warning = (
            f"These logs show one controller, and suit hindsight. It has no {foreign[0]}, so borel "
            "learns from them, with td.conservative at 1 unless that is given. Its agent may be "
            "worse than the controller."
        )
        return Choice(method, settings, [], [warning])
    # Phases whose lengths are given leave no room for one more.
    is_planned = "belief.pretrain_frames" in given and "reward_model.frames" not in given
    relabels = has_function(opened, reward) and not is_formula(reward)
    if is_planned and not relabels and settings.pop("mixing.rewards", None):
        return Choice(method, settings, [], [])
    if relabels:
        settings.pop("mixing.rewards", None)
    # Other settings of the user's may not fit the grid's.
    is_plain = preset == "default" and all(x.startswith(("run.", "mixing.")) for x in given)
    if advice.is_grid and is_plain and not is_tuned(find_method(method), env_name):
        settings = preset_settings(find_method(method), preset, "gridworld") | settings
    chosen = not any(given.get(name, x) != x for name, x in advice.for_borel.items())
    return Choice(method, settings, advice.reasons * chosen, [])


def gentler(settings: Mapping[str, Any], spec: Spec) -> dict[str, Any]:
    """Smaller steps and less noise for `--init`, as the usual ones would undo a good agent."""
    changed = {
        name: factor * settings[name] for name, factor in _GENTLER.items() if name in settings
    }
    if "policy.initial_log_std" in settings:
        changed["policy.initial_log_std"] = settings["policy.initial_log_std"] - _QUIETER
    # The start is among the agents, so the run cannot end below it. Test classes choose nothing.
    return changed | ({} if spec.task_classes else {"run.default_agent": "best"})
