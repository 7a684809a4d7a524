"""memorax's compiled PPO on the gridworld, which is written again here for its interface."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnax.environments.spaces import Discrete
from memorax import networks
from memorax.algorithms import PPO, PPOConfig

from benchmarks.peers import FRAMES_BETWEEN_EVALUATIONS, arguments, report

GOALS = np.array([(x, y) for x in range(5) for y in range(5) if x > 1 or y > 1])
MOVES = np.array([(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0)])
EPISODE, TRIAL = 15, 60


class State(NamedTuple):
    goal: Any
    cell: Any
    time: Any


class GridTrial:
    """A whole trial as one episode. It shows the cell, the last reward and the episode's clock."""

    def action_space(self, params: Any) -> Discrete:
        return Discrete(len(MOVES))

    def reset(self, key: Any, params: Any) -> tuple[Any, State]:
        return self.start(jax.random.choice(key, GOALS))

    def start(self, goal: Any) -> tuple[Any, State]:
        state = State(goal, jnp.zeros(2, int), jnp.zeros((), int))
        return self._shown(state, 0.0), state

    def step(self, key: Any, state: State, action: Any, params: Any) -> tuple[Any, ...]:
        cell, time = jnp.clip(state.cell + jnp.asarray(MOVES)[action], 0, 4), state.time + 1
        reward, done = jnp.where((cell == state.goal).all(), 1.0, -0.1), time == TRIAL
        goal = jnp.where(done, jax.random.choice(key, GOALS), state.goal)
        state = State(goal, jnp.where(time % EPISODE == 0, 0, cell), time % TRIAL)
        return self._shown(state, jnp.where(done, 0, reward)), state, reward, done, {}

    def _shown(self, state: State, reward: Any) -> Any:
        rest = jnp.array([reward, state.time % EPISODE / EPISODE])
        return jnp.concatenate([jax.nn.one_hot(state.cell, 5).ravel(), rest])


class Head(nn.Module):
    size: int
    last: nn.Module

    @nn.compact
    def __call__(self, x: Any, **others: Any) -> Any:
        return self.last(networks.MLP(self.size)(x) if self.size else x)

    def loss(self, *given: Any) -> Any:
        return self.last.loss(*given)


def network(settings: Any, last: nn.Module) -> networks.Network:
    size = settings.hidden_size
    cell = {"gru": nn.GRUCell, "lstm": nn.OptimizedLSTMCell}[settings.cell]
    return networks.Network(
        networks.FeatureExtractor(networks.MLP(size)),
        networks.RNN(cell=cell(size)),
        Head(settings.head_size, last),
    )


def main() -> None:
    _, seed, settings = arguments()
    env, batch = GridTrial(), settings.trials * TRIAL
    config = PPOConfig(
        name="ppo",
        num_envs=settings.trials,
        num_eval_envs=0,
        num_steps=TRIAL,
        gamma=settings.gamma,
        gae_lambda=settings.gae_lambda,
        num_minibatches=settings.minibatches,
        update_epochs=settings.epochs,
        normalize_advantage=True,
        clip_coef=0.2,
        clip_vloss=False,
        ent_coef=settings.entropy,
        vf_coef=0.5,
    )
    steps = settings.frames // batch * settings.epochs * settings.minibatches
    rate = optax.linear_schedule(settings.learning_rate, 0, steps)
    optimiser = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate))
    actor = network(settings, networks.heads.Categorical(len(MOVES)))
    critic = network(settings, networks.heads.VNetwork())
    agent = PPO(config, env, None, actor, critic, optimiser, optimiser)

    @jax.jit
    def exact_return(weights: Any) -> Any:
        unread, key = jnp.zeros((len(GOALS), 1), bool), jax.random.key(0)

        def step(carry: Any, _: Any) -> Any:
            memory, shown, state = carry
            memory, (choice, _) = actor.apply(weights, shown[:, None], *[unread] * 4, memory)
            play = jax.vmap(env.step, (None, 0, 0, None))
            shown, state, reward, *_ = play(key, state, choice.mode()[:, 0], None)
            return (memory, shown, state), reward.mean()

        first = (actor.initialize_carry((len(GOALS), None)), *jax.vmap(env.start)(GOALS))
        return jax.lax.scan(step, first, length=TRIAL)[1].sum()

    key, state = agent.init(jax.random.key(seed))
    # Weakly typed numbers would make it compile twice.
    state = jax.tree.map(np.asarray, state)
    stretch = FRAMES_BETWEEN_EVALUATIONS // batch * batch
    for frames in range(stretch, settings.frames + 1, stretch):
        key, state, _ = agent.train(key, state, stretch)
        report(frames, settings.frames, float(exact_return(state.actor_params)))


if __name__ == "__main__":
    main()
