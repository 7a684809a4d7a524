"""The C export, wrapped as a Functional Mock-up Unit for co-simulation (FMI 2.0)."""

import io
import tempfile
import uuid
import zipfile
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from beliefrl.deploy.c.cells import initialiser, literal
from beliefrl.deploy.c.running import SOURCES, compile_library
from beliefrl.deploy.c.sources import template
from beliefrl.envs.names import Names
from beliefrl.envs.spaces import categories, has_appended_mask, mask_entries, offsets
from beliefrl.importing import import_extra

FILE, _MODEL, _WRAPPER = "controller.fmu", "controller", "fmi2.c"
_ALARM, _PAST_TRIAL, _SEEN, _ACTION = 2, 3, "Observation", "Action"


class _Variable(NamedTuple):
    name: str
    causality: str
    reference: int
    """Its place among those of its kind in fmi2.c."""
    about: str
    kind: str = "Real"
    start: Any = None


def fmu_archive(texts: dict[str, str], facts: dict[str, Any], names: Names, step: float) -> bytes:
    """With its sources, and a binary for this platform. `facts` are those of agent.json."""
    fmpy = import_extra("fmpy", "fmu")
    guid = str(uuid.uuid5(uuid.NAMESPACE_OID, texts[SOURCES[0]]))
    starts = initialiser(map(literal, offsets(facts["observation_space"])))
    wrapper = template(_WRAPPER).substitute(guid=guid, sample_time=repr(step), starts=starts)
    sources = {name: texts[name] for name in SOURCES} | {_WRAPPER: wrapper}
    files = {f"sources/{name}": text.encode() for name, text in sources.items()}
    files["modelDescription.xml"] = _description(guid, [*_variables(facts, names, step)])
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in sources.items():
            Path(scratch, name).write_text(text, encoding="utf-8")
        library = Path(scratch, _MODEL + fmpy.sharedLibraryExtension)
        headers = f"-I{resources.files(fmpy) / 'c-code'}"
        compile_library(Path(scratch, _WRAPPER), library, headers, "-fvisibility=hidden")
        files[f"binaries/{fmpy.platform}/{library.name}"] = library.read_bytes()
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def _variables(facts: dict[str, Any], names: Names, step: float) -> Iterator[_Variable]:
    space, job, estimate = facts["observation_space"], facts["job"], facts["estimate"]
    seen = dict(enumerate(names.observations))
    if has_appended_mask(space):
        entries = range(len(categories(space)))[mask_entries(space) or slice(0)]
        seen |= {entry: f"action_mask[{index}]" for index, entry in enumerate(entries)}
    about = "Seconds between two actions, as in training. With 0, it acts at every step."
    yield _Variable("sample_time", "parameter", 0, about, start=step)
    for entry, name in seen.items():
        yield _Variable(name, "input", 2 + entry, _SEEN, start=float(offsets(space)[entry]))
    if job["shows_reward"]:
        yield _Variable("reward", "input", 1, "The reward of the last action", start=0)
    yield _Variable("new_task", "input", 0, "Forget everything at this sample", "Boolean", "false")
    if (job["episodes"] or 1) > 1:
        about = "This sample is an episode's last. The action holds, and the next starts another."
        yield _Variable("episode_end", "input", 1, about, "Boolean", "false")
    first = 2 + len(categories(space))
    for place, name in enumerate(names.actions, first):
        yield _Variable(name, "output", place, _ACTION)
    if job["steps"]:
        about = "The trial has gone on for longer than any in training"
        yield _Variable("past_trial", "output", _PAST_TRIAL, about, "Boolean")
    if "initial_evidence" in estimate:
        yield _Variable("alarm", "output", _ALARM, "The plant is unlike the family", "Boolean")
        yield _Variable("surprise", "output", first := first + len(names.actions), "Alarm above 1")
        ends = ("estimate", "low", "high")
        wanted = [f"{x['name']}_{end}" for x in estimate["parameters"] for end in ends]
        for place, name in enumerate(wanted, first + 1):
            yield _Variable(name, "output", place, "The estimate, and the ends of its 90% interval")


def _description(guid: str, variables: list[_Variable]) -> bytes:
    about = {"fmiVersion": "2.0", "modelName": _MODEL, "guid": guid, "generationTool": "beliefrl"}
    root, add = ElementTree.Element("fmiModelDescription", about), ElementTree.SubElement
    can = ("canHandleVariableCommunicationStepSize", "canNotUseMemoryManagementFunctions")
    simulation = add(root, "CoSimulation", dict.fromkeys(can, "true"), modelIdentifier=_MODEL)
    add(add(simulation, "SourceFiles"), "File", name=_WRAPPER)
    listed, structure = add(root, "ModelVariables"), add(root, "ModelStructure")
    unknowns = [add(structure, name) for name in ("Outputs", "InitialUnknowns")]
    for index, (each, name) in enumerate(zip(variables, _unique_names(variables), strict=True), 1):
        changes = {"parameter": "fixed", "output": "discrete"}.get(each.causality, "continuous")
        facts = {"name": name, "valueReference": str(each.reference), "causality": each.causality}
        facts["variability"] = "discrete" if each.kind == "Boolean" else changes
        start = {} if each.start is None else {"start": str(each.start)}
        add(add(listed, "ScalarVariable", facts, description=each.about), each.kind, start)
        for parent in unknowns * (each.causality == "output"):
            add(parent, "Unknown", index=str(index))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "UTF-8", xml_declaration=True)


def _unique_names(variables: list[_Variable]) -> list[str]:
    """Where two clash, it is an observation or an action that gets a `_`."""
    names: dict[_Variable, str] = {}
    taken = set()
    for each in sorted(variables, key=lambda x: x.about in (_SEEN, _ACTION)):
        name = "".join(x if x.isprintable() else "_" for x in each.name) or "_"
        while name in taken:
            name += "_"
        taken.add(names.setdefault(each, name))
    return [names[each] for each in variables]
