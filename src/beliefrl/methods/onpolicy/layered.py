"""A PPO policy with any of the levels, memories and second branch of BIMRL."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.data.acting import Percept
from beliefrl.data.trials import Transition, Trials
from beliefrl.envs.spec import Spec
from beliefrl.learners.lookahead import ValueModel, WorldModel
from beliefrl.losses.policy_gradient import Steps
from beliefrl.methods.context import Inputs, Memory
from beliefrl.methods.onpolicy.branches import Branch
from beliefrl.methods.onpolicy.config import Assembly
from beliefrl.methods.onpolicy.policy import Notes, PPOPolicy
from beliefrl.nets.actor_critic import ActorCritic
from beliefrl.nets.episodes import EpisodeGrid
from beliefrl.nets.levels import Level, LevelName
from beliefrl.nets.recall import Recall, Stores


class CoreState(NamedTuple):
    levels: dict[LevelName, Float[Array, "*batch hidden"]]
    stores: Stores | None = None


class Reading(NamedTuple):
    """What the memory's read of one step attended to."""

    slots: Float[Array, " slot"]
    stores: Float[Array, "2"]


class LayeredPolicy(PPOPolicy):
    control: Level | None
    recall: Recall | None
    value: ValueModel | None
    world: WorldModel | None
    resting: dict[str, Any] | None
    """The other branch's own parts, by their fields."""

    def __init__(self, rng: np.random.Generator, assembly: Assembly, spec: Spec) -> None:
        super().__init__(rng, assembly, spec)
        core, sizes = assembly.core, self.features.sizes
        latent = assembly.encoder.latent_size if assembly.encoder and assembly.belief else 0
        sizes |= {"belief": 2 * latent, "hidden": core.hidden_size, "output": core.output_size}

        def level(name: LevelName, recalled: int = 0) -> Level | None:
            if name not in core.levels:
                return None
            return Level(rng, core, name, sizes | {"recalled": recalled}, spec.trial_steps)

        def branch() -> dict[str, Any]:
            recall = None
            if assembly.recall.episodic:
                recall = Recall(rng, assembly.recall, sizes, spec.max_episode_steps)
            middle = level("value")
            return {
                "control": level("control", core.output_size if recall else 0),
                "recall": recall,
                "value": middle and ValueModel(rng, assembly.lookahead, middle, sizes),
            }

        self.control, self.recall, self.value = branch().values()
        self.world = self.resting = None
        if assembly.belief is not None and assembly.lookahead.targets:
            decoded = {"latent": latent * (2 if assembly.belief.latent == "deterministic" else 1)}
            self.world = WorldModel(rng, assembly.lookahead, level("world"), sizes | decoded)
        if assembly.branches.exploit_share:
            other = ActorCritic(rng, assembly.policy, self.input_sizes(), spec)
            parts = branch() | {"actor_critic": other}
            self.resting = {name: part for name, part in parts.items() if part is not None}

    @property
    def levels(self) -> dict[LevelName, Level]:
        found: dict[LevelName, Level | None] = {
            "control": self.control,
            "value": self.value.level if self.value else None,
            "world": self.world.level if self.world else None,
        }
        return {name: level for name, level in found.items() if level is not None}

    def switched(self) -> Self:
        """The same agent, acting by its other branch."""
        assert self.resting is not None
        return self.replace(**self.resting, resting={x: getattr(self, x) for x in self.resting})

    def acting_by(self, branch: Branch) -> Self:
        """Of a stored agent, which acts by the branch that its run evaluates."""
        return self if branch == self._parts.branches.evaluated else self.switched()

    def input_sizes(self) -> dict[str, int]:
        core = self._parts.core
        return super().input_sizes() | (
            {"control": core.output_size} if "control" in core.levels else {}
        )

    def start(self) -> Memory:
        if not self.levels:
            return super().start()
        hidden = {name: jnp.zeros(level.cell.size) for name, level in self.levels.items()}
        return (
            super()
            .start()
            ._replace(core=CoreState(hidden, self.recall.start() if self.recall else None))
        )

    def inputs(self, memory: Memory, percept: Percept, noise: Array) -> Inputs:
        inputs = super().inputs(memory, percept, noise)
        if self.control is not None:
            inputs["control"] = self.control.output(memory.core.levels["control"])
        return inputs

    def act(self, memory: Memory, percept: Percept, noise: Array) -> tuple[Array, Notes]:
        # The stores are too large to note at every step, and PPO can rebuild them.
        core = memory.core and CoreState(memory.core.levels)
        return super().act(memory._replace(core=core), percept, noise)

    def observe(self, memory: Memory, transition: Transition) -> Memory:
        return self.observe_and_read(memory, transition)[0]

    def observe_and_read(self, memory: Memory, step: Transition) -> tuple[Memory, Reading | None]:
        after, reading = super().observe(memory, step), None
        if memory.core is None:
            return after, None
        (hidden, stores), moved = memory.core, {}
        features, belief = self.features.of_step(*step[:4]), self.belief_vector(after)
        for name, level in self.levels.items():
            x = level.embed(features, step.episode_end, belief)
            if name == "control" and self.recall is not None:
                offers, used = self.recall.read(
                    stores, self.recall.cues(features["next_state"], belief)
                )
                recalled, shares = self.recall.mix(hidden[name], offers)
                x, reading = jnp.concatenate([x, recalled]), Reading(used, shares)
            moved[name] = level.step(hidden[name], x, hidden.get(self._parts.core.above(name)))
        if self.recall is not None and self.control is not None and reading is not None:
            output = self.control.output(moved["control"])
            slots = self.recall.slots(features["next_state"], belief, output)
            stores = self.recall.write(stores, slots, reading.slots, step.episode_end)
        return after._replace(core=CoreState(moved, stores)), reading

    def belief_vector(self, memory: Memory) -> Float[Array, "*batch belief"]:
        """Empty for an agent with no belief."""
        if self.decoders is None or self.encoder is None or memory.hidden is None:
            return memory.clock[..., :0]
        mean, log_std = self.encoder.belief(memory.hidden)
        return jnp.concatenate([mean, 2 * log_std], axis=-1)

    def after_each_step(self, trials: Trials) -> Memory:
        if not self.levels:
            return self.observe(trials.extras.memory, trials.steps)

        def along(steps: Transition) -> Memory:
            def step(memory: Memory, transition: Transition) -> tuple[Memory, Memory]:
                memory = self.observe(memory, transition)
                return memory, memory._replace(core=CoreState(memory.core.levels))

            return jax.lax.scan(step, self.start(), steps)[1]

        return jax.vmap(along)(trials.steps)

    def level_inputs(self, name: LevelName, trials: Trials) -> tuple[Array, Array | None]:
        """(a level's embedded steps, the level above it), from the notes of acting."""
        noted, features = trials.extras.memory, self.features.of_step(*trials.steps[:4])
        belief = _next(self.belief_vector(noted))
        x = self.levels[name].embed(features, trials.steps.episode_end, belief)
        return x, noted.core.levels.get(self._parts.core.above(name))

    def replay_control(self, trials: Trials) -> tuple[Float[Array, "trial time hidden"], Steps]:
        """(the control level before each step, the error in recalling that step in the end)

        What the stores are given to hold is what the level held when it acted.
        """
        control, recall, spec = self.control, self.recall, self.spec
        assert control is not None
        x, above = self.level_inputs("control", trials)
        if recall is None:
            return jax.vmap(control.unroll)(x, above)[:, :-1], jnp.zeros(trials.valid.shape)
        noted, state = trials.extras.memory, self.features.state(trials.steps.next_observation)
        belief, held = _next(self.belief_vector(noted)), _next(noted.core.levels["control"])
        output = jax.lax.stop_gradient(control.output(held))

        def of_trial(cues: Any, slots: Any, x: Array, above: Any, ends: Array, valid: Array) -> Any:
            grid = EpisodeGrid.of(ends, valid, spec.episodes_per_trial, spec.max_episode_steps)
            offers, at_end = recall.replay(cues, slots, grid)

            def step(hidden: Array, at: Any) -> tuple[Array, Array]:
                read = jnp.concatenate([at[0], recall.mix(hidden, at[1])[0]])
                return control.step(hidden, read, at[2]), hidden

            return jax.lax.scan(step, jnp.zeros(control.cell.size), (x, offers, above))[1], at_end

        cues, slots = recall.cues(state, belief), recall.slots(state, belief, output)
        ends = trials.steps.episode_end
        hidden, at_end = jax.vmap(of_trial)(cues, slots, x, above, ends, trials.valid)
        error = ((recall.mix(held, at_end)[0] - output) ** 2).mean(axis=-1)
        return hidden, jnp.where(trials.trial_end, 0, error)

    @property
    def _parts(self) -> Assembly:
        assert isinstance(self.assembly, Assembly)
        return self.assembly


def _next(noted: Float[Array, "trial time size"]) -> Float[Array, "trial time size"]:
    """Notes are made before a step. No decision follows a trial's last, so it needs none after."""
    return jnp.pad(noted[:, 1:], ((0, 0), (0, 1), (0, 0)))
