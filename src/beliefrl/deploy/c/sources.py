"""`controller.c` and `controller.h`, from an export's graphs and its description."""

from importlib import resources
from string import Template
from typing import Any

import numpy as np

from beliefrl.deploy.c.cells import Constants, initialiser, literal
from beliefrl.deploy.c.operations import c_function
from beliefrl.envs.spaces import action_scaling, categories, mask_entries, offsets
from beliefrl.errors import UsageError
from beliefrl.estimation import readout
from beliefrl.estimation.readout import Readout

_BEFORE_OUTPUTS = 2
"""A reading begins with the surprise and the steps."""
_MOST_LISTED = 64


def c_sources(graphs: dict[str, bytes], facts: dict[str, Any]) -> dict[str, str]:
    """`facts` are those of agent.json."""
    if facts["privileges"]:
        raise UsageError("This agent reads its task, which a real plant hides. It exports as ONNX.")
    seen, actions, estimate = facts["observation_space"], facts["action_space"], facts["estimate"]
    constants, (_, _, lows, highs) = Constants(), action_scaling(actions)
    functions = [c_function(name, graphs[name], constants) for name in ("act", "observe")]
    tables = {
        "initial_memory": facts["initial_memory"],
        "observation_options": categories(seen),
        "observation_starts": offsets(seen),
        "action_options": categories(actions),
        # Inwards, where float32 cannot hold a bound.
        "action_lows": np.where(
            np.float32(lows) < lows, np.nextafter(np.float32(lows), np.inf), lows
        ),
        "action_highs": np.where(
            np.float32(highs) > highs, np.nextafter(np.float32(highs), -np.inf), highs
        ),
    }
    named = {name: constants.name(np.array(x)) for name, x in tables.items()}
    named["tables"], evidence = (
        "\n".join(constants.definitions),
        estimate.get("initial_evidence", []),
    )
    # What follows is defined only where the estimate is compiled.
    constants.definitions.clear()
    named["initial_evidence"] = constants.name(np.array(evidence))
    named["estimate"] = _estimate(graphs, estimate, constants) if evidence else ""
    mask, job = mask_entries(seen), facts["job"]
    header = template("controller.h").substitute(
        hash=facts["controller"],
        observations=len(categories(seen)),
        actions=len(categories(actions)),
        observation_names=_listing("observation", facts["observation_names"]),
        action_names=_listing("action", facts["action_names"]),
        memory=len(facts["initial_memory"]),
        evidence=len(evidence),
        reads_reward=int(job["shows_reward"]),
        episodes=job["episodes"] or 0,
        steps=(job["episodes"] or 0) * (job["steps"] or 0),
        parameters=len(estimate.get("parameters", ())),
    )
    named |= {"functions": "\n\n".join(functions), "mask_start": str(mask.start if mask else -1)}
    return {"controller.h": header, "controller.c": template("controller.c").substitute(**named)}


def template(name: str) -> Template:
    folder = resources.files("beliefrl.deploy.c")
    return Template(folder.joinpath("templates", name).read_text("utf-8"))


def option_values(options: list[Any]) -> list[float]:
    return options if isinstance(options[0], int | float) else [*range(len(options))]


def _estimate(graphs: dict[str, bytes], facts: dict[str, Any], constants: Constants) -> str:
    functions = [c_function(name, graphs[name], constants) for name in ("weigh", "estimate")]
    readouts, rows = [Readout(x) for x in facts["parameters"]], []
    for each in readouts:
        values = np.array(option_values(each.options)) if each.options else each.levels
        pointers = ", ".join(constants.name(x) for x in (each.prior, each.trust, values))
        rows.append(f"{{{_BEFORE_OUTPUTS + each.entries.start}, {pointers}}}")
    counts = [len(x.options or ()) for x in readouts]
    tables = {"knots": readout.KNOTS, "levels": readout.LEVELS, "stages": np.array(facts["stages"])}
    named = {name: constants.name(x) for name, x in tables.items()}
    return template("estimate.c").substitute(
        **named,
        tables="\n".join(constants.definitions),
        functions="\n\n".join(functions),
        facts=initialiser(rows or ["{0, 0, 0, 0}"]),
        names=initialiser(_quoted(x.name) for x in readouts),
        option_counts=initialiser(map(str, counts)),
        most_options=max([1, *counts]),
        reading=facts["reading_size"],
        components=readout.COMPONENTS,
        knot_count=len(readout.KNOTS),
        level_count=len(readout.LEVELS),
        stage_count=len(facts["stages"]),
        reach=literal(readout.REACH),
        halvings=readout.HALVINGS,
        narrowest=literal(readout.LOG_SCALES[0]),
        widest=literal(readout.LOG_SCALES[1]),
    )


def _listing(vector: str, names: list[str]) -> str:
    """A comment on each entry, unless they are as many as an image's."""
    shown = names if len(names) <= _MOST_LISTED else []
    return "".join(f"/* {vector}[{at}]: {_quoted(x)} */\n" for at, x in enumerate(shown))


def _quoted(text: str) -> str:
    """As UTF-8, with nothing that could end the string or form a trigraph."""
    plain = (
        chr(x) if (chr(x).isascii() and chr(x).isalnum()) or chr(x) in "_.[] " else f"\\{x:03o}"
        for x in text.encode(errors="replace")
    )
    return f'"{"".join(plain)}"'
