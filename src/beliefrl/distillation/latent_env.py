"""A Gymnasium environment as a distilled controller sees it."""

from typing import Any

import gymnasium
import jax
import numpy as np

from beliefrl.compiling import compile_program
from beliefrl.core.trials import Transition
from beliefrl.deploy.agent import load_stepwise
from beliefrl.distillation.controller import Controller
from beliefrl.envs.spaces import categories, observation_to_vector, vector_to_action
from beliefrl.envs.spec import describe_actions, describe_observations
from beliefrl.errors import UsageError
from beliefrl.jax_options import with_our_options
from beliefrl.store.folder import PathLike


class LatentEnv(gymnasium.Wrapper):
    """Observations are the bits that the controller reads, and actions are its latent actions.

    `bit_names` names the bits. Each `info` has the real `observation`, and the `latent_action`
    that the controller would take. Memory lasts for a trial's episodes, or until a reset with a
    seed or with `options={"new_task": True}`.

    Args:
        env: An environment like the one that the controller was distilled in.
        run: A run that `distill` wrote, or its folder.
        checkpoint: As for `load`.
    """

    @with_our_options
    def __init__(
        self, env: gymnasium.Env, run: PathLike, *, checkpoint: str | int | None = None
    ) -> None:
        super().__init__(env)
        controller = load_stepwise(run, checkpoint, None).policy
        if not isinstance(controller, Controller):
            raise UsageError(f"{run} is not a distilled controller. `distill` makes one.")
        self._controller, blueprint = controller, controller.blueprint
        self._family = family = blueprint.spec
        observed = categories(describe_observations(env.observation_space))
        shrunk = "shrunk" in str(family.observation_space)
        if describe_actions(env.action_space) != family.action_space or not (
            shrunk or observed == family.observation_categories
        ):
            raise UsageError("This environment has other spaces than the controller was made for.")
        names = blueprint.bit_names
        self.bit_names = (*blueprint.labels.expressions, *names[blueprint.label_bits :])
        self.observation_space = gymnasium.spaces.MultiBinary(blueprint.visible_bits)
        self.action_space = gymnasium.spaces.Discrete(blueprint.choices)
        self._look, self._remember = compile_program(_look), compile_program(Controller.observe)
        self._episodes, self._ended = 0, False

    @with_our_options
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        options = dict(options or {})
        new = options.pop("new_task", False) or seed is not None or not self._ended
        if new or self._episodes >= self._family.episodes_per_trial:
            self._memory, self._episodes = self._controller.start(), 0
        self._ended = False
        observation, info = self.env.reset(seed=seed, options=options or None)
        return self._seen(self._memory, observation, info)

    @with_our_options
    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action):
            raise UsageError(f"{action!r} is not in the latent actions, {self.action_space}.")
        family, vector = self._family, self._actions[int(action)]
        observation, reward, terminated, truncated, info = self.env.step(
            vector_to_action(family.action_space, vector)
        )
        following = observation_to_vector(family.observation_space, observation)
        taken: Any = (self._observation, vector, np.float32(float(reward)), following)
        self._ended = bool(terminated or truncated)
        self._episodes += self._ended
        # The last state of an episode still has its reward and its stacked observations.
        running, self._memory = (
            self._remember(
                self._controller, self._memory, Transition(*taken, *np.array([x, False]))
            )
            for x in (False, self._ended)
        )
        bits, info = self._seen(running, observation, info)
        return bits, reward, terminated, truncated, info

    def _seen(self, memory: Any, observation: Any, info: dict[str, Any]) -> tuple[Any, Any]:
        self._observation = observation_to_vector(
            self._family.observation_space, observation
        ).copy()
        bits, choice, self._actions = jax.device_get(
            self._look(self._controller, memory, self._observation)
        )
        noted = {"observation": observation, "latent_action": int(choice.argmax())}
        return bits.astype(np.int8), info | noted


def _look(controller: Controller, memory: Any, observation: Any) -> Any:
    bits, every = controller.embed(memory, observation), jax.numpy.eye(controller.blueprint.choices)
    return bits, controller.choose(bits), jax.vmap(controller.action, (None, 0))(bits, every)
