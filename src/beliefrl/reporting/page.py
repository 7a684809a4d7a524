"""One self-contained HTML page about one or more runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from beliefrl.core.method import GivenMethod
from beliefrl.errors import UsageError
from beliefrl.evaluation.results import reference_name
from beliefrl.evaluation.scoring import EXAMPLES
from beliefrl.jax_options import with_our_options
from beliefrl.reporting import (
    beliefs,
    certified,
    classes,
    curves,
    distilled,
    html,
    levels,
    mazes,
    questions,
    replayed_logs,
    subtasks,
)
from beliefrl.reporting.comparing.gathering import gather, is_study
from beliefrl.reporting.comparing.page import write_comparison
from beliefrl.reporting.diagnosis import diagnose
from beliefrl.reporting.drawing import style
from beliefrl.reporting.imagined import imagined_tasks
from beliefrl.reporting.replay import replay
from beliefrl.reporting.source import RunData
from beliefrl.reporting.strips import film_strips
from beliefrl.store.folder import PathLike
from beliefrl.verify.labels import Labels

_MOST_IN_DETAIL = 12


@with_our_options
def report(*runs: PathLike, out: PathLike | None = None, method: GivenMethod | None = None) -> Path:
    """Write the page and return its path. Needs only the runs' folders.

    Studies, and more than 12 runs, get statistics over seeds in place of each run's details, and
    a folder of figures and tables beside the page.

    Args:
        runs: The runs or studies, or their folders.
        out: An `.html` file; by default `report.html` in the first run's folder.
        method: The method again, for runs whose method is not built in.
    """
    if any(isinstance(run, list | tuple) for run in runs):
        raise UsageError("Give each run as an argument of its own: report(*runs).")
    if not runs:
        raise UsageError("Give at least one run to report on.")
    paths = [Path(run).expanduser() for run in runs]
    beside = paths[0].parent if paths[0].is_file() else paths[0]
    path = beside / "report.html" if out is None else Path(out).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"A report is one HTML file, so its name must end in .html, not {path}.")
    if len(runs) > _MOST_IN_DETAIL or any(map(is_study, paths)):
        if out is None and len(runs) > 1 and is_study(paths[0]):
            raise UsageError(
                "A page on several studies belongs to none of them. Give it with --out."
            )
        write_comparison(gather(paths), path)
        return path
    data = [RunData.read(run, method) for run in runs]
    by_env = defaultdict(list)
    for run in filter(lambda run: run.evaluation, data):
        by_env[run.record.env_label, str(run.record.env_settings)].append(run)
    with style():
        body = [] if data[1:] else [*_opening(data[0])]
        body += [
            _summary(data),
            *(html.picture(curves.returns(group)) for group in by_env.values()),
        ]
        body += [part for run in data for part in _run_section(run, folded=len(data) > 1)]
    title = ", ".join(dict.fromkeys(f"{r.record.method} on {r.record.env_label}" for r in data))
    html.write_page(path, title, body)
    return path


def _opening(run: RunData) -> Iterator[str]:
    if run.caveats:
        yield html.items(f"Warning: {text}" for text in run.caveats)
    yield from questions.section(run)


def _summary(runs: Sequence[RunData]) -> str:
    header = (
        "Run",
        "Method",
        "Seed",
        "Frames",
        "Time",
        "Trial return",
        "95% interval",
        "References",
    )
    rows = [
        (
            run.name,
            run.record.method,
            run.record.seed,
            f"{run.frames:,}",
            f"{run.seconds:,.0f} s",
            *_scores(run),
        )
        for run in runs
    ]
    protocols = dict.fromkeys(
        f"{run.record.env_label}: {run.evaluation.protocol}." for run in runs if run.evaluation
    )
    notes = "".join(html.note(f"Evaluated on {x}") for x in protocols)
    return "<h2>Training</h2>" + html.table(header, rows) + notes


def _scores(run: RunData) -> tuple[str, str, str]:
    if (evaluation := run.evaluation) is None and run.estimate:
        mean, low, high = run.estimate.agent
        logger = f"the logged controller {run.estimate.logger.mean:.5g}"
        return f"{mean:.5g}, estimated from logs", f"at 90%: {low:.5g} to {high:.5g}", logger
    if evaluation is None:
        return "not measured", "", ""
    return (
        f"{evaluation.trial_return:.5g}",
        "{:.5g} to {:.5g}".format(*evaluation.interval),
        ", ".join(f"{reference_name(k)} {v:.5g}" for k, v in evaluation.references.items()),
    )


def _about_logs(run: RunData) -> str:
    logs = run.record.logs
    trained_on = logs.get("training_tasks", run.record.spec.logged_tasks)
    facts = [
        f"{logs['transitions']:,} transitions from {logs['path']}, with "
        f"{trained_on} tasks to train on and {len(logs['held_out'])} held out.",
        f"Source of rewards that were not logged: {logs['rewards']}.",
        *logs.get("choices", ()),
        *[str(run.estimate)] * (run.estimate is not None),
        *logs["warnings"],
    ]
    return "<h2>The logs</h2>" + html.items(facts)


def _about_time(spent: dict[str, float]) -> str:
    total = sum(spent.values())
    rows = [(name.capitalize(), f"{x:,.1f} s", f"{x / total:.0%}") for name, x in spent.items()]
    note = (
        "Each part includes its compilation. Starting up and saving are not counted. With "
        "run.overlap, learning runs beside the simulator, so the run took less than their sum."
    )
    return (
        "<h2>Where the time went</h2>"
        + html.table(("Part", "Time", "Share"), rows)
        + html.note(note)
    )


def _run_section(run: RunData, folded: bool) -> Iterator[str]:
    if folded:
        yield f'<details class="run"><summary>{escape(run.name)}</summary>'
        yield from _opening(run)
    if run.record.logs:
        yield _about_logs(run)
        yield html.picture(curves.estimated_lead(run))
        yield from replayed_logs.section(run)
    if origin := run.record.init:
        yield html.note(f"Started from the agent of {origin['run']}.")
    if facts := run.record.adaptation:
        yield html.note(f"Adapted from {facts['source']} to {facts['steps']:,} steps of one task.")
    yield from certified.without_a_model(run)
    if run.record.distillation:
        yield from distilled.section(run)
    elif symptoms := list(diagnose(run)):
        items = "".join(
            f"<li><b>{escape(name)}.</b> {escape(text)}</li>" for name, text in symptoms
        )
        yield f"<h2>Why this run may be failing</h2><ul>{items}</ul>"
    yield from classes.section(run)
    for draw in (subtasks.usage, subtasks.over_a_trial, imagined_tasks, film_strips):
        yield html.picture(draw(run))
    yield from map(html.picture, [*mazes.section(run), *levels.section(run)])
    trial = replay(run.policy, run.examples, EXAMPLES.index("typical"))
    if trial is None and not run.record.distillation:
        yield html.note("This method has no explicit belief to show.")
    elif trial is not None:
        yield html.picture(beliefs.reward_map(run, trial))
        yield html.picture(beliefs.latent(run, trial))
        total = trial.steps.reward.sum()
        kind = "trial" if run.evaluation else "logged trial, which a controller played,"
        yield html.note(f"Shown on a {kind} with a typical return, {total:.4g}.")
    caption = "Each term before its weight, against frames."
    yield html.picture(curves.metrics(run, "Loss terms", caption, ("loss/",)))
    caption = (
        f"For each of {', '.join(run.record.limits.get('properties', ()))}: the share of "
        "training's trials that violate it, with exploration noise, and its weight."
    )
    yield html.picture(curves.metrics(run, "Limits", caption, ("limit/",)))
    yield html.picture(curves.held_out_losses(run))
    caption = "The codes in a batch, the schedules, and how often each label holds in training."
    yield html.picture(curves.metrics(run, "Codes in training", caption, ("latent/", "label/")))
    caption = (
        "The networks' errors on the controller's own trials: 1 - the chance of the next code, "
        "the reward's, and the return's from the start at a discount of 0.99."
    )
    yield html.picture(curves.metrics(run, "The model in training", caption, ("model/",)))
    caption = "The policy's health, and the norms of each part's gradient and weights."
    yield html.picture(
        curves.metrics(
            run,
            "Diagnostics",
            caption,
            ("policy/", "replay/", "bonus/", "virtual/", "gradient/", "weights/"),
        )
    )
    caption = "The same for the policy that is paid no bonus."
    yield html.picture(curves.metrics(run, "The exploitation branch", caption, ("exploitation/",)))
    if run.spent:
        yield _about_time(run.spent)
    record = run.record
    settings = {"preset": record.preset} | record.settings | record.env_settings | record.versions
    settings |= record.logs.get("settings", {})
    settings = {f"own part {name}": kind for name, kind in record.parts.items()} | settings
    if facts := record.distillation:
        settings |= {name: facts[name] for name in ("objective", "teacher")}
        written = Labels(**facts["labels"]).meanings
        settings |= {f"labels.{name}": text for name, text in written.items()}
    table = html.table(("Setting", "Value"), settings.items())
    yield f"<details><summary>Settings and versions</summary>{table}</details>"
    if folded:
        yield "</details>"
