"""Each command: it reads its arguments, calls the function of its name, and prints the result."""

import dataclasses
import json
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Annotated, Any, Literal

import tyro

import beliefrl
from beliefrl.cli.output import print_result
from beliefrl.cli.parsing import flag, read_arguments
from beliefrl.cli.settings_help import (
    asks_for_settings,
    preset_in,
    show_distillation_settings,
    show_settings,
)
from beliefrl.errors import TrainingError, unknown_name

_JSON = flag("json", bool, False, help="Print JSON.")
_REPEATED: Any = Annotated[tuple[str, ...], tyro.conf.UseAppendAction]
_BASELINES = flag("baseline", _REPEATED, ())
_VARY = flag("vary", Annotated[list[list[str]], tyro.conf.UseAppendAction], [], metavar="RANGE")
_EXAMPLE_ENVS = {
    "sac": "semicircle",
    "mql": "semicircle",
    "hindsight": "wind",
    "drqv2": "pixel-pendulum",
}
_SETTINGS = (
    "Every setting is also a flag, which wins over --config. `beliefrl {} --help` lists them."
)


def demo(arguments: list[str]) -> None:
    beliefrl.demo(**read_arguments("demo", beliefrl.demo, arguments))


def list_all(arguments: list[str]) -> None:
    from beliefrl.workflows.catalogue import catalogue

    print_result(_call("list", catalogue, arguments))


def train(arguments: list[str]) -> None:
    if asks_for_settings(arguments):
        method, env = arguments[:2]
        env = _EXAMPLE_ENVS.get(method, "gridworld") if env.startswith("-") else env
        show_settings(f"train {method} {env} --out RUN", method, env, arguments)
    note = f"{_SETTINGS.format('train METHOD ENV')} A gym:ID takes --vary name=low..high or "
    note += "name=a,b,c, --vary-test for held-out values, --continuing, --change-every N and "
    note += "--no-shows-reward."
    own = _BASELINES, flag("require", _REPEATED, ())
    print_result(_call("train", beliefrl.train, arguments, *own, note=note).path)


def resume(arguments: list[str]) -> None:
    print_result(_call("resume", beliefrl.resume, arguments, _BASELINES).path)


def calibrate(arguments: list[str]) -> None:
    print_result(_call("calibrate", beliefrl.calibrate, arguments, _BASELINES).path)


def evaluate(arguments: list[str]) -> None:
    given = read_arguments("evaluate", beliefrl.evaluate, arguments, _BASELINES, _VARY, _JSON)
    given["vary"] = [entry for group in given["vary"] for entry in group]
    as_json, result = given.pop("json"), _diverted(beliefrl.evaluate, **given)
    defined = {name: x for name, x in dataclasses.asdict(result).items() if x is not None}
    print_result(json.dumps(defined) if as_json else result)


def collect(arguments: list[str]) -> None:
    if asks_for_settings(arguments):
        from beliefrl.workflows.collect import METHOD, settings_for

        env = arguments[0]
        tasks = settings_for(env, preset_in(arguments), {}, False).get("run.train_tasks")
        show_settings(f"collect {env} --out DATA", METHOD, env, arguments, tasks)
    print_result(
        _call("collect", beliefrl.collect, arguments, note=_SETTINGS.format("collect ENV"))
    )


def data(arguments: list[str]) -> None:
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help"):
        print(
            "usage: beliefrl data info DATA [--json]",
            "beliefrl data convert DATA --out DATA",
            sep="\n       ",
        )
        return
    if name not in ("info", "convert"):
        raise unknown_name("data command", name, ("info", "convert"))
    function, own = getattr(beliefrl, f"data_{name}"), [_JSON] * (name == "info")
    note = _SETTINGS.format("train borel")
    given = read_arguments(
        f"data {name}", function, arguments[1:], *own, note=note, of_file="data."
    )
    _print(given.pop("json", False), _diverted(function, **given))


def check_env(arguments: list[str]) -> None:
    note = "Exits with 1 if there is a mistake. Takes --vary and --env.* flags as `train` does."
    result = _call("check-env", beliefrl.check_env, arguments, note=note)
    if rate := result.steps_per_second:
        print_result(f"The bare simulator makes {rate:,.0f} steps a second on one core.")
    print_result(result)
    if result.mistakes:
        sys.exit(1)


def distill(arguments: list[str]) -> None:
    if asks_for_settings(arguments):
        show_distillation_settings(arguments[0], arguments)
    objective = flag("objective", Literal["imitation", "vae", "wae"], "imitation")
    note = _SETTINGS.format("distill ENV")
    print_result(_call("distill", beliefrl.distill, arguments, objective, note=note).path)


def certify(arguments: list[str]) -> None:
    each = (
        flag("properties", _REPEATED, (), name="property"),
        flag("regions", _REPEATED, (), name="region"),
    )
    note = "Give --property and --region once for each."
    strict = flag("strict", bool, False, help="Exit with 1 unless every threshold holds.")
    own = *each, _VARY, _JSON, strict
    given = read_arguments("certify", beliefrl.certify, arguments, *own, note=note)
    given["vary"] = [entry for group in given["vary"] for entry in group]
    as_json, is_strict = given.pop("json"), given.pop("strict")
    _print(as_json, certificate := _diverted(beliefrl.certify, **given))
    # With no threshold at all, nothing has been shown either.
    if is_strict and {x.verdict for x in certificate.properties} - {None} != {"holds"}:
        sys.exit(1)


def tour(arguments: list[str]) -> None:
    start = flag("start", tuple[float, float, float, float, float] | None, None)
    note = _SETTINGS.format("train drqv2 tour")
    given = read_arguments("tour", beliefrl.tour, arguments, start, _JSON, note=note)
    _print(given.pop("json"), _diverted(beliefrl.tour, **given))


def export(arguments: list[str]) -> None:
    print_result(_call("export", beliefrl.export, arguments))


def report(arguments: list[str]) -> None:
    given = read_arguments("report", beliefrl.report, arguments)
    print_result(_diverted(beliefrl.report, *given.pop("runs"), **given))


def study(arguments: list[str]) -> None:
    # So that a scheduler's SIGTERM lets the runs save, as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        print_result(done := _call("study", beliefrl.study, arguments))
    finally:
        signal.signal(signal.SIGTERM, before)
    for first, reason in done.failures.items():
        raise TrainingError(
            f"{len(done.failures)} of the runs failed; the report lists them, and the same command "
            f"tries them again. The first is {first}: {reason}"
        )


def _call(command: str, function: Any, arguments: list[str], *own: Any, note: str = "") -> Any:
    return _diverted(function, **read_arguments(command, function, arguments, *own, note=note))


def _diverted(function: Callable[..., Any], *positional: Any, **named: Any) -> Any:
    with redirect_stdout(sys.stderr):
        return function(*positional, **named)


def _print(as_json: bool, result: Any) -> None:
    print_result(json.dumps(dataclasses.asdict(result), default=str) if as_json else result)
