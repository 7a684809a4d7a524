"""Starting a run from another run's agent, whatever that agent is made of.

The new agent first learns to act as the old one does, on trials that it plays ever more itself
(DAgger; Ross et al., 2011). Meanwhile its method's own update fits its critic and its belief, so
that training proper does not begin by following a critic that knows nothing.
"""

import dataclasses
from collections import deque
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from beliefrl.agents.imitation import distance
from beliefrl.agents.on_policy import OnPolicyLearner
from beliefrl.collection.adapting import Adapted
from beliefrl.collection.padding import Padding
from beliefrl.compiling import compile_program
from beliefrl.core.collector import Request
from beliefrl.core.method import Branches, GivenMethod, Imagines
from beliefrl.core.needs import require_its_inputs
from beliefrl.core.policy import Percept, Policy, as_teacher, no_noise
from beliefrl.core.randomness import Stream, draw_key, generator, with_key_data
from beliefrl.core.trials import Transition, Trials, joined
from beliefrl.errors import UsageError
from beliefrl.rl.optimiser import Adam, AdamState, Params, adam_state, descend
from beliefrl.store.agents import load_agent, policy_hash, rebuild_learner
from beliefrl.store.files import named
from beliefrl.store.folder import Folder, PathLike
from beliefrl.training.checkpoints import Progress, Restored
from beliefrl.training.choosing import SLOWER_BELIEF
from beliefrl.training.setup import Setup

_ROUNDS, _REMEMBERED, _STEPS, _BATCH_FRAMES = 32, 8, 2048, 1600
_RATE = 4e-3


class _DAggerPolicy(Policy):
    """The student, with the teacher watching each step and noting what it would have done."""

    student: Any
    teacher: Policy
    teacher_acts: Bool[Array, ""]

    @property
    def privileges(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.student.privileges + self.teacher.privileges))

    def start(self) -> PyTree:
        return self.student.start(), self.teacher.start()

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return self.student.noise(key, shape)

    def act(self, memory: PyTree, percept: Percept, noise: Array) -> tuple[Array, PyTree]:
        own, notes = self.student.act(memory[0], percept, noise)
        shown = self.teacher.act(memory[1], percept, no_noise(self.teacher))[0]
        return jnp.where(self.teacher_acts, shown, own), (notes, shown)

    def observe(self, memory: PyTree, transition: Transition) -> PyTree:
        return self.student.observe(memory[0], transition), self.teacher.observe(
            memory[1], transition
        )


class Start(NamedTuple):
    teacher: Policy
    weights: Policy | None
    """The same policy as a source of weights; None unless its spaces are the new run's."""


def with_start(setup: Setup, run: PathLike, method: GivenMethod) -> tuple[Setup, Start]:
    """Checks that the run's agent fits, and notes it in the record."""
    if not isinstance(setup.learner, OnPolicyLearner) or setup.collector is None:
        raise UsageError(
            f"--init starts a method that learns by PPO, such as varibad or rl2, and not "
            f"{setup.record.method}. The run that it names may be of any method."
        )
    folder, spec = Folder(run), setup.record.spec
    record = folder.read_record()
    if record.built_in_method is None and record.method != setup.record.method:
        raise UsageError(f"{folder.path} is of an outside method, so it can only start that one.")
    learner = rebuild_learner(record, None if record.built_in_method else method)[1]
    policy, facts = load_agent(folder, None, learner)
    require_its_inputs(policy, record.spec, spec, f"The agent of {folder.path}")
    spaces = [dataclasses.asdict(x) for x in (record.spec, spec)]
    same = all(spaces[0][x] == spaces[1][x] for x in ("observation_space", "action_space"))
    if policy.privileges and not (same and record.spec.task_size == spec.task_size):
        raise UsageError(
            f"The agent of {folder.path} reads its task, which is of another kind here."
        )
    about = {
        "run": str(folder.path.resolve()),
        "agent": policy_hash(policy),
        "frames": facts["frames"],
    }
    teacher = as_teacher(policy)
    start = Start(teacher, policy) if same else Start(Adapted(teacher, record.spec, spec), None)
    return dataclasses.replace(setup, record=dataclasses.replace(setup.record, init=about)), start


def imitate_start(setup: Setup, start: Start, fresh: Restored) -> Restored:
    """Trains the fresh agent by DAgger. Its frames count as the run's first iteration."""
    learner, collector = cast(OnPolicyLearner, setup.learner), setup.collector
    assert collector is not None
    spec, count = setup.record.spec, setup.config.run.trials_per_iteration
    state = learner.lengthened(_with_weights(fresh.state, start.weights), spec.trial_steps)
    adam = adam_state(_with_trained_memory(state.policy).ppo_params)
    dataset = deque[Any](maxlen=_REMEMBERED)
    # The updates of these learners need trials that they collect in their own way.
    is_plain = not (isinstance(learner, Branches | Imagines) or setup.limits)
    phases = (learner.phases[0], learner.phases[-1 if is_plain else 0])
    measure, update = (compile_program(with_key_data(x.update, 2)) for x in phases)
    imitate, frames = compile_program(_imitate), 0
    rounds = int(np.clip(setup.config.run.frames // (4 * count * spec.trial_steps), 1, _ROUNDS))
    own = state.policy.config
    # For now imitation undoes any harm, so the belief can learn at its usual pace.
    pace = own.belief and min(own.belief.learning_rate / SLOWER_BELIEF, _RATE / 2)
    state = state.replace(policy=_with_belief(state.policy, learning_rate=pace))
    for done in range(rounds):
        rng = generator(setup.record.seed, Stream.INIT, 1 + done)
        players = _DAggerPolicy(state.policy, start.teacher, jnp.asarray(done < rounds // 4))
        tasks = rng.integers(spec.train_tasks or 1, size=count).astype(np.int32)
        played = collector.collect(players, Request(draw_key(rng), "train", tasks, False))
        trials = played._replace(extras=played.extras[0])
        state = (update if done else measure)(state, trials, draw_key(rng))[0]
        dataset.extend([jax.device_get(played)] * (1 if done else _REMEMBERED))
        size = int(np.clip(_BATCH_FRAMES // spec.trial_steps, 4, 64))
        rows = rng.integers(_REMEMBERED * count, size=(_STEPS // max(rounds, 4), size))
        rate = np.float32(_RATE * (1 - done / rounds) * min(1, (done + 1) / 2))
        policy, adam = imitate(state.policy, adam, joined(dataset), rows, rate)
        state, frames = state.replace(policy=policy), frames + int(np.sum(played.valid))
    return fresh._replace(
        state=state.replace(policy=state.policy.replace(config=own)),
        progress=Progress(iteration=1, frames=frames),
        unevaluated={"iteration": 1, "frames": frames},
        padding=Padding(lengths=[spec.trial_steps], planned=spec.trial_steps),
    )


def _with_belief(policy: Any, **settings: Any) -> Any:
    if (belief := policy.config.belief) is None:
        return policy
    belief = dataclasses.replace(belief, **settings)
    return policy.replace(config=dataclasses.replace(policy.config, belief=belief))


def _with_trained_memory(policy: Any) -> Any:
    """Imitation trains the memory too, even where PPO does not."""
    return _with_belief(policy, policy_gradient=True)


def _with_weights(state: Any, source: Policy | None) -> Any:
    """Copies the source's weights, if both policies have the same arrays."""
    shapes = [{name: x.shape for name, x in named(each).items()} for each in (state.policy, source)]
    if type(source) is not type(state.policy) or shapes[0] != shapes[1]:
        return state
    leaves = jax.tree.map(jnp.array, jax.tree.leaves(source))
    return state.replace(policy=jax.tree.unflatten(jax.tree.structure(state.policy), leaves))


def _imitate(policy: Any, adam: AdamState, dataset: Trials, rows: Array, rate: Array) -> Any:
    student = _with_trained_memory(policy)

    def loss(params: Params, drawn: Array) -> tuple[Array, Any]:
        trials = jax.tree.map(lambda leaf: leaf[drawn], dataset)
        notes, shown = trials.extras
        actions = student.evaluate_sequences(params, trials._replace(extras=notes))[0]
        if any(policy.spec.action_categories):
            errors = -actions.log_prob(shown)
        else:
            errors = distance(policy, actions.mean, shown)
        return (error := errors.mean(where=trials.valid)), {"error": error}

    options = Adam(rate, max_grad_norm=1.0, orthogonal=1.0)
    params, adam, _ = descend(loss, student.ppo_params, adam, rows, options)
    return policy.with_params(params), adam
