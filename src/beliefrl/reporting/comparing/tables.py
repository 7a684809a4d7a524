"""The tables of a comparison."""

from statistics import fmean

import numpy as np

from beliefrl.reporting.comparing import statistics
from beliefrl.reporting.comparing.formats import Cell, Table
from beliefrl.reporting.comparing.scores import AGGREGATES, Comparison
from beliefrl.store.outcomes import Outcome


def all_tables(compared: Comparison) -> dict[str, Table]:
    """The tables that have rows, by name."""
    makers = [_aggregates, _returns, _improvement, _scales, _parts]
    makers += [_distilled, _certified, _search, _runs]
    return {table.name: table for make in makers if (table := make(compared)).rows}


def _mean(values: list[float]) -> Cell:
    """One run has no interval."""
    return statistics.estimate(statistics.mean, [np.array(values)]) if values[1:] else values[0]


def _aggregates(compared: Comparison) -> Table:
    rows: list[list[Cell]] = [[x, *compared.aggregates[x].values()] for x in compared.ranked]
    caption = "Normalised scores over all environments, with 95% stratified bootstrap intervals."
    return Table("aggregates", "Over all environments", caption, ["Method", *AGGREGATES], rows)


def _returns(compared: Comparison) -> Table:
    header = ["Environment", "Method", "Seeds", "Frames", "Trial return", "Score"]
    succeeds = any("success" in runs[0].evaluation for runs in compared.cells.values())
    rows = []
    for (env, method), runs in compared.cells.items():
        returns, frames = compared.returns(env, method), round(fmean(x.frames for x in runs))
        score = float(compared.scales[env].score(returns).mean())
        row: list[Cell] = [env, method, len(runs), frames, _mean(returns.tolist()), score]
        successes = [x.evaluation["success"] for x in runs if "success" in x.evaluation]
        rows.append(row + [_mean(successes) if successes else None] * succeeds)
    caption = "Means over seeds, with 95% bootstrap intervals."
    return Table("returns", "On each environment", caption, header + ["Success"] * succeeds, rows)


def _improvement(compared: Comparison) -> Table:
    rows: list[list[Cell]] = [[*pair, chance] for pair, chance in compared.improvements.items()]
    caption = (
        "The chance that a run of one method beats a run of the other, on a random environment."
    )
    return Table(
        "improvement",
        "Probability of improvement",
        caption,
        ["Method", "Other", "Probability"],
        rows,
    )


def _scales(compared: Comparison) -> Table:
    protocols = {
        env: runs[0].evaluation["protocol"] for (env, _), runs in reversed(compared.cells.items())
    }
    rows: list[list[Cell]] = [
        [env, x.low, x.low_name, x.high, x.high_name, "; ".join(protocols[env].split("; ")[:2])]
        for env, x in compared.scales.items()
    ]
    header = ["Environment", "Score 0", "Source of 0", "Score 1", "Source of 1", "Protocol"]
    return Table(
        "scales", "What a score means", "Scores are linear in the trial return.", header, rows
    )


def _parts(compared: Comparison) -> Table:
    rows: list[list[Cell]] = [
        [*key, runs[0].made_of] for key, runs in compared.cells.items() if runs[0].made_of
    ]
    caption = "Your own parts by their class, or encoder.cell, whose default depends on the family."
    return Table("parts", "Memories and parts", caption, ["Environment", "Method", "Has"], rows)


def _distilled(compared: Comparison) -> Table:
    def per_episode(runs: list[Outcome]) -> Cell:
        return _mean([fmean(x.evaluation["episode_returns"]) for x in runs]) if runs else None

    rows: list[list[Cell]] = []
    for (env, name), runs in compared.distilled.items():
        teacher = runs[0].teacher or ""
        taught = compared.cells.get((env, teacher), [])
        rows.append([env, name, teacher, len(runs), per_episode(runs), per_episode(taught)])
    header = ["Environment", "Controller", "Teacher", "Seeds", "Return", "Teacher return"]
    caption = "Returns an episode. They are not pooled with the others."
    return Table("distilled", "Distilled controllers", caption, header, rows)


def _certified(compared: Comparison) -> Table:
    rows: list[list[Cell]] = [
        [run.env, run.method, run.seed, *(claim[x] for x in ("formula", "latent", "low", "high"))]
        for runs in compared.distilled.values()
        for run in runs
        for claim in run.claims
    ]
    header = ["Environment", "Controller", "Seed", "Property", "Latent", "Low", "High"]
    return Table(
        "certificates", "Certificates", "Each holds for one seed's controller.", header, rows
    )


def _search(compared: Comparison) -> Table:
    rows: list[list[Cell]] = []
    for search in compared.results.tuning:
        for index, (values, mean) in enumerate(
            zip(search["candidates"], search["returns"], strict=True)
        ):
            settings = ", ".join(f"{name} = {value}" for name, value in values.items())
            verdict = "failed" if mean is None else "chosen" * (index == search["chosen"])
            rows.append([search["env"], search["method"], index, settings, mean, verdict])
    header = ["Environment", "Method", "Candidate", "Settings", "Trial return", "Verdict"]
    caption = "Means over the search's own seeds. No other table or figure has those runs."
    return Table("search", "The search", caption, header, rows)


def _runs(compared: Comparison) -> Table:
    rows: list[list[Cell]] = [
        [
            x.env,
            x.method,
            x.seed,
            x.frames,
            x.seconds,
            x.evaluation["trial_return"],
            x.evaluation.get("success"),
        ]
        for x in compared.results.outcomes
    ]
    header = ["Environment", "Method", "Seed", "Frames", "Seconds", "Trial return", "Success"]
    return Table("runs", "Every run", "", header, rows)
