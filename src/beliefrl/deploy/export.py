"""Writing an export: ONNX graphs and their runner, or the same graphs as C."""

import ast
import inspect
import json
from pathlib import Path
from typing import Any, Literal

import jax

from beliefrl.core.method import GivenMethod
from beliefrl.core.policy import Branch
from beliefrl.core.trials import Transition, blank_trials
from beliefrl.deploy import calls
from beliefrl.deploy.agent import load_estimator, load_stepwise
from beliefrl.deploy.stepwise import Stepwise, StepwiseEstimator, describe_job
from beliefrl.envs import spaces
from beliefrl.envs.spec import Spec
from beliefrl.errors import warn
from beliefrl.estimation import readout
from beliefrl.importing import FMU_PREFIX, import_extra
from beliefrl.jax_options import with_our_options
from beliefrl.settings.values import read_value
from beliefrl.store.agents import load_examples, policy_hash
from beliefrl.store.files import require_empty, writing
from beliefrl.store.folder import LATEST, Folder, PathLike

_HEADER = '''"""An agent exported by beliefrl (MIT licence). Needs only NumPy and ONNX Runtime.

    from agent import Agent

    agent = Agent()
    agent.new_task()  # at the start of each trial
    action = agent.act(observation)
    agent.observe(next_observation, reward, episode_end)
    agent.estimate(0.9), agent.alarm  # if its run was calibrated
"""
{imports}


class UsageError(ValueError):
    """A call out of order, or with a wrong value."""
'''


Format = Literal["onnx", "c", "fmu"]


@with_our_options
def export(
    run: PathLike,
    *,
    out: PathLike,
    format: Format = "onnx",
    checkpoint: str | int | None = None,
    method: GivenMethod | None = None,
    branch: Branch | None = None,
) -> Path:
    """Write a run's agent, with its estimate and its alarm, for use without JAX.

    Args:
        run: The run, or its folder.
        out: A new or empty folder.
        format: `onnx`, with an `agent.py` that needs only NumPy and ONNX Runtime; `c`, which
            is C99 that allocates nothing and needs only libm, with a self-test; or `fmu`, which
            adds that C as an FMU for Simulink, Modelica and other FMI 2.0 tools.
        checkpoint: `last`, `best`, or the frames of an earlier evaluation. By default the last,
            or the best of a distillation.
        method: The method again, if it is not built in.
        branch: For an agent with two policies: `exploration` or `exploitation`.
    """
    folder, kind = Path(out).expanduser(), read_value("format", format, Format)
    require_empty(folder)
    agent = load_stepwise(run, checkpoint, method, branch)
    for module in ("onnx", "onnxruntime"):
        import_extra(module, "onnx")
    warn(*Folder(run).read_sources().caveats)
    from beliefrl.deploy import export_runner as runner
    from beliefrl.deploy import fmu
    from beliefrl.deploy.c.sources import c_sources
    from beliefrl.deploy.c.vectors import self_test

    estimator, estimate = load_estimator(run, agent)
    record = Folder(run).read_record()
    if estimator is None:
        if record.has_simulator and not record.distillation:
            warn(f"This export has no estimate or alarm. {estimate['why_none']}")
        # The run's own reason may name its folder, which an export should not give away.
        estimate = {"why_none": "Its run had none when it was exported."}
    else:
        estimate["reading_size"] = jax.eval_shape(
            estimator.read, {"evidence": estimator.start}
        ).size
    names = record.column_names
    facts = {
        "format_version": runner.EXPORT_VERSION,
        "observation_space": agent.spec.observation_space,
        "action_space": agent.spec.action_space,
        "observation_names": names.observations,
        "action_names": names.actions,
        "controller": policy_hash(agent.policy),
        "privileges": agent.privileges,
        "job": describe_job(agent.spec),
        "initial_memory": agent.start.tolist(),
        "estimate": estimate,
    }
    graphs, files = _graphs(agent, estimator), {"agent.json": json.dumps(facts).encode()}
    if kind == "onnx":
        files |= {f"{name}.onnx": content for name, content in graphs.items()}
        files["agent.py"] = _one_file([spaces, readout, calls, runner]).encode()
    else:
        texts = c_sources(graphs, facts)
        texts |= self_test(agent, estimator, estimate, _typical_steps(Folder(run), agent.spec))
        files |= {name: text.encode() for name, text in texts.items()}
        if kind == "fmu":
            is_fmu = (record.env or "").startswith(FMU_PREFIX)
            step = record.env_settings["env.step"] if is_fmu else 0.0
            files[fmu.FILE] = fmu.fmu_archive(texts, facts, names, step)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            for name, content in files.items():
                (folder / name).write_bytes(content)
        except OSError:
            for name in files:
                (folder / name).unlink(missing_ok=True)
            raise
    return folder


def _graphs(agent: Stepwise, estimator: StepwiseEstimator | None) -> dict[str, bytes]:
    from beliefrl.deploy.graph import to_onnx

    spec = agent.spec
    sizes = calls.vector_sizes(spec.observation_space, spec.action_space, agent.start.size)
    seen = {name: sizes[name] for name in ("memory", "observation")} | agent.privileges
    graphs = {
        "act": to_onnx(lambda x: agent.act(x, agent.no_noise), seen, "action"),
        "observe": to_onnx(agent.observe, sizes, "next_memory"),
    }
    if estimator is not None:
        kept = {"evidence": estimator.start.size}
        step = {name: size for name, size in sizes.items() if name != "memory"}
        graphs["weigh"] = to_onnx(estimator.observe, kept | step, "next_evidence")
        graphs["estimate"] = to_onnx(estimator.read, kept, "reading")
    return graphs


def _typical_steps(folder: Folder, spec: Spec) -> Transition:
    """Of the run's latest example trial. Before any evaluation, two blank ones."""
    if not folder.evaluated_agents():
        steps = jax.tree.map(lambda x: x[0], blank_trials(spec, 1, 2).steps)
        steps.observation[:, spec.mask or slice(0)] = 1
        return steps
    trials = folder.read_agent(LATEST, lambda file: load_examples(file, spec))[0]["examples"]
    return jax.tree.map(lambda x: x[0, trials.valid[0]], trials.steps)


def _one_file(modules: list[Any]) -> str:
    """The modules' own source, joined, so that an export behaves exactly as `load` does."""
    imports, bodies = set(), []
    for module in modules:
        source = inspect.getsource(module)
        found = [x for x in ast.parse(source).body if isinstance(x, ast.Import | ast.ImportFrom)]
        imports |= {text for x in found if "beliefrl" not in (text := ast.unparse(x))}
        bodies.append("\n".join(source.splitlines()[found[-1].end_lineno :]).strip())
    header = _HEADER.format(imports="\n" + "\n".join(sorted(imports, reverse=True)))
    return "\n\n\n".join([header.strip(), *bodies]) + "\n"
