"""Models of each logged unit's dynamics and of its reward.

Each is a regression y = m(x) + Phi(x) z + noise, whose networks are shared by all units. The latent
z is one unit's own. Given a stretch of its log, z has a Gaussian posterior in closed form (Harrison
et al., 2018), so the networks learn by the marginal likelihood and need no encoder.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from beliefrl.core.trials import Transition
from beliefrl.envs.spec import Spec
from beliefrl.nets.layers import MLP, Module, parameter, relu
from beliefrl.settings.values import Count, Frames, Natural, Positive, Range, Rare, Width

_RIDGE, _ROUNDING = 1e-4, 4e-6
_DEGREES = 4.0
"""Degrees of freedom of the Student-t likelihood, which limits the weight of outliers."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    frames: Frames[Natural] = 4_000_000
    """Logged steps that it learns from, before the agent does. With 0 the agent only imitates."""
    lags: Count = 8
    """The past steps that it reads. They must cover the dead time. Judged from the logs."""
    replayed: tuple[Natural, ...] = ()
    """The entries of an observation that no action moves, such as set points. Judged likewise."""
    derived: tuple[Natural, ...] = ()
    """The entries that are weighted sums of others, such as errors. Judged likewise."""
    reads_replayed: bool = True
    """Whether replayed entries may move the plant, as a measured load does. With no dither the
    actions follow from them, and the logs cannot tell which of the two moved it."""
    members: Annotated[int, Range(4, 32)] = 4
    """Models in the ensemble. Half of them train the agent, and the others judge it."""
    latent_size: Width = 6
    """The numbers by which units may differ."""
    layers: tuple[Width, ...] = (32, 32)
    """Hidden layers."""
    learning_rate: Positive = 6e-3
    """Adam's step size, which falls linearly to zero."""
    batch_trials: Rare[Count] = 8
    """Stretches of log in each gradient step."""


class Whitening(NamedTuple):
    mean: Float[Array, " size"]
    matrix: Float[Array, "size size"]
    inverse: Float[Array, "size size"]

    @staticmethod
    def unit(size: int) -> "Whitening":
        return Whitening(*map(parameter, (np.zeros(size), np.eye(size), np.eye(size))))

    @staticmethod
    def of(rows: Float[Array, "row size"], counts: Bool[Array, " row"]) -> "Whitening":
        """Fitted to the rows where `counts` holds. Constant columns map to zero."""
        first, mask = rows[counts.argmax()][None], counts[:, None]
        mean = first + (rows - first).mean(axis=0, where=mask, keepdims=True)
        centred = jnp.where(mask, rows - mean, 0) / jnp.sqrt(counts.sum())
        std = jnp.linalg.norm(centred, axis=0, keepdims=True)
        scale = jnp.where(std > 0, 1 / std, 0)
        values, vectors = jnp.linalg.eigh((centred * scale).T @ (centred * scale))
        values = jnp.maximum(values, 0)[None]
        # Directions in which the logs never vary are shut out, and not blown up.
        matrix = (vectors * jnp.sqrt(values) / (values + _RIDGE)) @ vectors.T
        inverse = (vectors * (values + _RIDGE) / jnp.sqrt(values + _RIDGE**2)) @ vectors.T
        return Whitening(mean[0], scale.T * matrix, inverse * std)

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        return (x - jnp.broadcast_to(self.mean, x.shape)) @ self.matrix


class Scales(NamedTuple):
    """A least-squares fit to the first batch, and the whitening of its inputs and residuals."""

    inputs: Whitening
    slopes: Float[Array, "inputs outputs"]
    residuals: Whitening

    @staticmethod
    def unit(inputs: int, outputs: int) -> "Scales":
        slopes = parameter(np.zeros((inputs, outputs)))
        return Scales(Whitening.unit(inputs), slopes, Whitening.unit(outputs))

    @staticmethod
    def of(x: Array, y: Array, counts: Bool[Array, "*batch"]) -> "Scales":
        x, y, counts = x.reshape(counts.size, -1), y.reshape(counts.size, -1), counts.ravel()
        inputs = Whitening.of(x, counts)
        white = jnp.where(counts[:, None], inputs(x), 0)
        slopes = white.T @ (y - y.mean(axis=0, where=counts[:, None])[None]) / counts.sum()
        return Scales(inputs, slopes, Whitening.of(y - white @ slopes, counts))

    def scaled(self, x: Array, y: Array) -> tuple[Array, Array]:
        white = self.inputs(x)
        return white, self.residuals(y - white @ self.slopes)


class Fit(NamedTuple):
    """The posterior of z in each trial."""

    mean: Float[Array, "trial latent"]
    root: Float[Array, "trial latent latent"]
    """The Cholesky factor of its precision."""
    loss: Float[Array, " trial"]
    """The negative log marginal likelihood, up to a constant."""

    def sample(self, noise: Float[Array, "trial latent"]) -> Float[Array, "trial latent"]:
        spread = solve_triangular(self.root, noise[..., None], trans="T", lower=True)
        return self.mean + spread[..., 0]


class Regression(Module):
    """y = m(x) + Phi(x) z, on inputs and residuals that `Scales` has whitened."""

    linear: Float[Array, "inputs terms"]
    network: MLP
    log_noise: Float[Array, " outputs"]

    def __init__(
        self, rng: np.random.Generator, config: ModelConfig, inputs: int, outputs: int, smooth: bool
    ) -> None:
        terms = outputs * (1 + config.latent_size)
        self.linear = parameter(0.02 * rng.standard_normal((inputs, terms)) / inputs**0.5)
        self.network = MLP(rng, [inputs, *config.layers, terms], jnp.tanh if smooth else relu, 0.02)
        if smooth:
            # So that it starts out nearly linear, as most plants are.
            first = self.network.layers[0].weight
            self.network = eqx.tree_at(lambda x: x.layers[0].weight, self.network, first / 4)
        self.log_noise = parameter(np.zeros(outputs))

    def terms(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs term"]:
        """m(x), and then the columns of Phi(x)."""
        return (x @ self.linear + self.network(x)).reshape(*x.shape[:-1], len(self.log_noise), -1)

    def fit(
        self,
        x: Float[Array, "trial time inputs"],
        y: Float[Array, "trial time outputs"],
        counts: Bool[Array, "trial time"],
    ) -> Fit:
        terms, count = self.terms(x), counts.sum(axis=1)
        weights = counts[..., None] * jnp.exp(-self.log_noise)[None, None]
        error = (weights * (y - terms[..., 0])).reshape(len(x), -1)
        basis = (weights[..., None] * terms[..., 1:]).reshape(*error.shape, -1)
        # Where there is hardly any noise, rounding would swamp the prior and break the factor.
        prior = 1 + jax.lax.stop_gradient(_ROUNDING * (basis**2).sum(axis=(1, 2), keepdims=True))
        precision = prior * jnp.eye(basis.shape[-1])[None] + basis.mT @ basis
        root = jnp.linalg.cholesky(precision)
        # The error is least at the mean, so no gradient needs to pass through that.
        mean = jax.lax.stop_gradient(
            jax.scipy.linalg.cho_solve((root, True), basis.mT @ error[..., None])
        )
        squares = ((error - (basis @ mean)[..., 0]) ** 2).sum(axis=1) + (mean**2).sum(axis=(1, 2))
        loss = (count * y.shape[-1] + _DEGREES) / 2 * jnp.log1p(squares / _DEGREES)
        loss += jnp.log(jnp.diagonal(root, axis1=1, axis2=2)).sum(axis=1)
        # The likelihood leaves each trial's noise free, which the posterior must then measure.
        variance = (squares + _DEGREES) / (count * y.shape[-1] + _DEGREES)
        root = root / jnp.sqrt(variance)[:, None, None]
        return Fit(mean[..., 0], root, loss + count * self.log_noise.sum())

    def predict(
        self, scales: Scales, x: Float[Array, "trial *time inputs"], z: Float[Array, "trial latent"]
    ) -> Float[Array, "trial *time outputs"]:
        """In the logs' own units, up to a constant."""
        terms = self.terms(white := scales.inputs(x))
        z = jnp.expand_dims(z, range(1, x.ndim))
        residual = terms[..., 0] + (terms[..., 1:] * z).sum(axis=-1)
        return white @ scales.slopes + residual @ scales.residuals.inverse


class Member(NamedTuple):
    dynamics: Regression
    reward: Regression


class Plant(Module):
    """An ensemble, and how the steps of a log become its inputs."""

    members: Member
    """Stacked along a first axis."""
    dynamics_scales: Scales
    reward_scales: Scales
    spreading: Float[Array, "predicted observation"]
    """How a change in the predicted entries changes the whole observation."""
    config: ModelConfig = eqx.field(static=True)
    predicted: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, config: ModelConfig, spec: Spec) -> None:
        size, actions = len(spec.observation_categories), len(spec.action_categories)
        others = {*config.replayed, *config.derived}
        self.config, self.predicted = config, tuple(x for x in range(size) if x not in others)
        kept, outputs = len(self._kept), len(self.predicted)
        read = kept if config.reads_replayed else outputs
        inputs = read + actions + len(config.replayed) + config.lags * (read + actions + 1)
        members = [
            Member(
                Regression(rng, config, inputs, outputs, smooth=True),
                Regression(rng, config, 2 * kept + actions, 1, smooth=False),
            )
            for _ in range(config.members)
        ]
        self.members = jax.tree.map(lambda *leaves: parameter(np.stack(leaves)), *members)
        self.dynamics_scales = Scales.unit(inputs, outputs)
        self.reward_scales = Scales.unit(2 * kept + actions, 1)
        self.spreading = parameter(np.zeros((outputs, size)))

    @property
    def _kept(self) -> np.ndarray:
        return np.array([*self.predicted, *self.config.replayed], int)

    @property
    def _read(self) -> np.ndarray:
        return self._kept if self.config.reads_replayed else self._kept[: len(self.predicted)]

    def lag(self, steps: Transition) -> Float[Array, "*batch lag"]:
        """A step as history for later ones: its change, its action, and a 1 that padding lacks."""
        change = (steps.next_observation - steps.observation)[..., self._read]
        return jnp.concatenate([change, steps.action, jnp.ones_like(change[..., :1])], axis=-1)

    def pasts(self, steps: Transition) -> Float[Array, "trial time past lag"]:
        """The steps before each one in its episode, latest first."""
        time = np.arange(steps.reward.shape[1])
        earlier = time[:, None] - np.arange(1, self.config.lags + 1)
        episode = steps.episode_end.cumsum(axis=1) - steps.episode_end
        same = (earlier >= 0)[None] & (episode[:, earlier.clip(0)] == episode[..., None])
        return jnp.where(same[..., None], self.lag(steps)[:, earlier.clip(0)], 0)

    def dynamics_inputs(self, steps: Transition, past: Float[Array, "*batch past lag"]) -> Array:
        """The dynamics model's inputs. Of the next observation, only replayed entries count."""
        replayed = np.array(self.config.replayed, int)
        outside = (steps.next_observation - steps.observation)[..., replayed]
        flat = past.reshape(*past.shape[:-2], -1)
        return jnp.concatenate(
            [steps.observation[..., self._read], steps.action, outside, flat], -1
        )

    def reward_inputs(self, steps: Transition) -> Array:
        before, after = steps.observation[..., self._kept], steps.next_observation[..., self._kept]
        return jnp.concatenate([before, after - before, steps.action], axis=-1)

    def problems(self, steps: Transition, pasts: Array) -> tuple[tuple[Array, Array], ...]:
        """(inputs, outputs) of the dynamics, and of the reward."""
        change = self.lag(steps)[..., : len(self.predicted)]
        return (
            (self.dynamics_inputs(steps, pasts), change),
            (self.reward_inputs(steps), steps.reward[..., None]),
        )

    def measured(self, steps: Transition, pasts: Array, counts: Bool[Array, "trial time"]) -> Self:
        dynamics, reward = (Scales.of(*x, counts) for x in self.problems(steps, pasts))
        change = (steps.next_observation - steps.observation) * counts[..., None]
        change = change.reshape(counts.size, -1)
        sizes = jnp.linalg.norm(kept := change[:, self._kept], axis=0, keepdims=True) + 1e-30
        weights = jnp.linalg.lstsq(kept / sizes, change, rcond=1e-5)[0] / sizes.T
        exact = np.eye(change.shape[1], dtype=np.float32)[list(self.predicted)]
        derived = np.isin(np.arange(change.shape[1]), self.config.derived)[None]
        spreading = jnp.where(derived, weights[: len(exact)], exact)
        return self.replace(dynamics_scales=dynamics, reward_scales=reward, spreading=spreading)

    def fits(self, member: Member, steps: Transition, pasts: Array, counts: Array) -> list[Fit]:
        """The posteriors of the dynamics model and of the reward model."""
        scales = (self.dynamics_scales, self.reward_scales)
        parts = zip(member, scales, self.problems(steps, pasts), strict=True)
        return [model.fit(*units.scaled(*problem), counts) for model, units, problem in parts]
