"""BIMRL's policy."""

from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.agents.policy import Memory
from beliefrl.agents.ppo_policy import PPOPolicy, RolloutExtras
from beliefrl.belief.model import as_vector
from beliefrl.core.policy import Branch, Percept
from beliefrl.core.trials import Transition, Trials
from beliefrl.envs.spec import Spec
from beliefrl.methods.bimrl.config import BIMRLConfig
from beliefrl.methods.bimrl.levels import Level, LevelName
from beliefrl.methods.bimrl.lookahead import Future, ValueModel, WorldModel
from beliefrl.methods.bimrl.recall import Recall, Stores
from beliefrl.nets.normaliser import Inputs
from beliefrl.nets.parts import Weighted
from beliefrl.rl.bonus import Surprise
from beliefrl.rl.episodes import EpisodeGrid
from beliefrl.rl.optimiser import Params
from beliefrl.rl.policy_gradient import Steps, masked_mean


class CoreState(NamedTuple):
    levels: dict[LevelName, Float[Array, "*batch hidden"]]
    stores: Stores | None = None


class Reading(NamedTuple):
    """The attention weights of one read, on the slots and on the two stores."""

    slots: Float[Array, " slot"]
    stores: Float[Array, "2"]


class BIMRLPolicy(PPOPolicy):
    """PPO's policy with BIMRL's recurrent levels, its two memories, and a second branch."""

    stored_as: ClassVar = PPOPolicy.stored_as | {"other_branch": "resting"}
    control: Level | None
    recall: Recall | None
    value: ValueModel | None
    world: WorldModel | None
    other_branch: dict[str, Any] | None
    """The other branch's own parts, by their fields."""

    def __init__(self, rng: np.random.Generator, config: BIMRLConfig, spec: Spec) -> None:
        super().__init__(rng, config, spec)
        core, sizes = config.core, self.normaliser.sizes
        latent = config.encoder.latent_size if config.encoder and config.belief else 0
        sizes |= {"belief": 2 * latent, "output": core.output_size}
        sizes["hidden"] = core.shape("control").hidden_size

        read = {k: x for k, x in sizes.items() if k != "reward" or spec.shows_reward}

        def level(name: LevelName, recalled: int = 0) -> Level | None:
            if name not in core.levels:
                return None
            return Level(rng, core, name, read | {"recalled": recalled}, spec.trial_steps)

        def branch() -> dict[str, Any]:
            recall = None
            if config.recall.episodic:
                recall = Recall(rng, config.recall, read, spec.max_episode_steps)
            middle = level("value")
            return {
                "control": level("control", core.output_size if recall else 0),
                "recall": recall,
                "value": middle and ValueModel(rng, config.lookahead, middle, sizes),
            }

        self.control, self.recall, self.value = branch().values()
        self.world = self.other_branch = None
        if config.belief is not None and config.lookahead.targets:
            decoded = {"latent": latent * (2 if config.belief.latent == "deterministic" else 1)}
            self.world = WorldModel(rng, config.lookahead, level("world"), sizes | decoded)
        if config.branches.exploit_share:
            other = self.new_actor_critic(rng)
            parts = branch() | {"actor_critic": other}
            self.other_branch = {name: part for name, part in parts.items() if part is not None}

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
        assert self.other_branch is not None
        return self.replace(
            **self.other_branch, other_branch={x: getattr(self, x) for x in self.other_branch}
        )

    @property
    def default_branch(self) -> Branch | None:
        return None if self.other_branch is None else self.config.branches.evaluated

    def acting_by(self, branch: Branch) -> Self:
        return self if branch == self.default_branch else self.switched()

    @property
    def ppo_params(self) -> Params:
        own = {"control": self.control, "recall": self.recall}
        return super().ppo_params | {name: part for name, part in own.items() if part}

    @property
    def vae_params(self) -> Params:
        return super().vae_params | ({"world": self.world} if self.world else {})

    def unrolled(self, trials: Trials, behaviour: Self) -> tuple[Memory, Weighted]:
        memory, losses = super().unrolled(trials, behaviour)
        if self.control is None:
            return memory, losses
        # The levels read the belief as it was, so they take the belief model that acted.
        hidden, error = self.replace(belief_model=behaviour.belief_model).replay_control(trials)
        if weight := self.config.recall.reconstruction_weight:
            losses["loss/recall"] = (weight, masked_mean(error, trials.valid))
        return memory._replace(core=CoreState({"control": hidden})), losses

    def surprise(self, memory: Memory, steps: Transition) -> Surprise | None:
        """With an episodic memory, states are as far apart as their keys in it."""
        if (found := super().surprise(memory, steps)) is None or self.recall is None:
            return found
        return found._replace(key_of=partial(self.recall.keys, belief=self.belief_vector(memory)))

    def prediction_errors(self, memory: Memory, steps: Transition) -> dict[str, Array]:
        errors, model = super().prediction_errors(memory, steps), self.belief_model
        if self.world is None or model is None or memory.hidden is None:
            return errors
        top = memory.core and memory.core.levels.get("world")
        context = self.world.context(model.latent(model.posterior(memory.hidden)), top)
        first = jnp.zeros(steps.reward.shape, int)
        now = Future(steps, self.normaliser.of_steps(steps), first, first == 0)
        return errors | self.world.errors(context, [now], self.normaliser)

    def input_sizes(self) -> dict[str, int]:
        core = self.config.core
        return super().input_sizes() | (
            {"control": core.output_size} if "control" in core.levels else {}
        )

    def start(self) -> Memory:
        if not self.levels:
            return super().start()
        hidden = {name: jnp.zeros(level.cell.size) for name, level in self.levels.items()}
        core = CoreState(hidden, self.recall.start() if self.recall else None)
        return super().start()._replace(core=core)

    def inputs(self, memory: Memory, percept: Percept, noise: Array) -> Inputs:
        inputs = super().inputs(memory, percept, noise)
        if self.control is not None:
            inputs["control"] = self.control.output(memory.core.levels["control"])
        return inputs

    def act(self, memory: Memory, percept: Percept, noise: Array) -> tuple[Array, RolloutExtras]:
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
        features, belief = self.normaliser.of_steps(step), self.belief_vector(after)
        for name, level in self.levels.items():
            x = level.embed(features, step.episode_end, belief)
            if name == "control" and self.recall is not None:
                offers, used = self.recall.read(
                    stores, self.recall.cues(features["next_state"], belief)
                )
                recalled, shares = self.recall.mix(hidden[name], offers)
                x, reading = jnp.concatenate([x, recalled]), Reading(used, shares)
            moved[name] = level.step(hidden[name], x, hidden.get(self.config.core.above(name)))
        if self.recall is not None and self.control is not None and reading is not None:
            output = self.control.output(moved["control"])
            slots = self.recall.slots(features, belief, output)
            stores = self.recall.write(stores, slots, reading.slots, step.episode_end)
        return after._replace(core=CoreState(moved, stores)), reading

    def belief_vector(self, memory: Memory) -> Float[Array, "*batch belief"]:
        """Empty for an agent with no belief."""
        if self.belief_model is None or self.config.belief is None or memory.hidden is None:
            return memory.clock[..., :0]
        return as_vector(self.belief_model.posterior(memory.hidden))

    def after_each_step(self, trials: Trials) -> Memory:
        if not self.levels:
            return super().after_each_step(trials)

        def along(steps: Transition) -> Memory:
            def step(memory: Memory, transition: Transition) -> tuple[Memory, Memory]:
                memory = self.observe(memory, transition)
                return memory, memory._replace(core=CoreState(memory.core.levels), tables=None)

            return jax.lax.scan(step, self.start(), steps)[1]

        return jax.vmap(along)(trials.steps)

    def level_inputs(self, name: LevelName, trials: Trials) -> tuple[Array, Array | None]:
        """(a level's embedded steps, the states of the level above), from `trials.extras`."""
        noted, features = trials.extras.memory, self.normaliser.of_steps(trials.steps)
        belief = _next(self.belief_vector(noted))
        x = self.levels[name].embed(features, trials.steps.episode_end, belief)
        return x, noted.core.levels.get(self.config.core.above(name))

    def replay_control(self, trials: Trials) -> tuple[Float[Array, "trial time hidden"], Steps]:
        """(the control level before each step, the error in recalling that step in the end)

        The memories are filled with the level's outputs from when it acted.
        """
        control, recall, spec = self.control, self.recall, self.spec
        assert control is not None
        x, above = self.level_inputs("control", trials)
        if recall is None:
            return control.unroll(x, above)[:, :-1], jnp.zeros(trials.valid.shape)
        noted, features = trials.extras.memory, self.normaliser.of_steps(trials.steps)
        belief, held = _next(self.belief_vector(noted)), _next(noted.core.levels["control"])
        output = jax.lax.stop_gradient(control.output(held))

        def of_trial(cues: Any, slots: Any, x: Array, above: Any, ends: Array, valid: Array) -> Any:
            grid = EpisodeGrid.of(ends, valid, spec)
            offers, at_end = recall.replay(cues, slots, grid)

            def step(hidden: Array, at: Any) -> tuple[Array, Array]:
                read = jnp.concatenate([at[0], recall.mix(hidden, at[1])[0]])
                return control.step(hidden, read, at[2]), hidden

            return jax.lax.scan(step, jnp.zeros(control.cell.size), (x, offers, above))[1], at_end

        cues, slots = (
            recall.cues(features["next_state"], belief),
            recall.slots(features, belief, output),
        )
        ends = trials.steps.episode_end
        hidden, at_end = jax.vmap(of_trial)(cues, slots, x, above, ends, trials.valid)
        error = ((recall.mix(held, at_end)[0] - output) ** 2).mean(axis=-1)
        return hidden, jnp.where(trials.trial_end, 0, error)


def _next(noted: Float[Array, "trial time size"]) -> Float[Array, "trial time size"]:
    """From the values before each step to those after it. After the last, none is needed."""
    return jnp.pad(noted[:, 1:], ((0, 0), (0, 1), (0, 0)))
