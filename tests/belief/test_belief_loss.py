import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Doors, prepared
from scipy import stats
from scipy.special import expit, softmax

from beliefrl.belief.encoder import GaussianPosterior, belief_kl
from beliefrl.belief.subsampling import subsample

EVERY_TERM = {"belief.beliefs": None, "belief.transitions": None, "belief.reduction": "sum"}


def test_belief_kl_matches_quadrature():
    z, dz = np.linspace(-20, 20, 4001, retstep=True)
    mean, std = np.array([[0.5], [-1.0]]), np.array([[2.0], [0.3]])
    log_q = np.vstack([stats.norm.logpdf(z), stats.norm.logpdf(z, mean, std)])
    for prior, log_p in (("previous", log_q[:-1]), ("fixed", log_q[:1])):
        expected = (np.exp(log_q[1:]) * (log_q[1:] - log_p)).sum(axis=1) * dz
        actual = belief_kl(jnp.asarray(mean[None]), jnp.log(std[None]), prior)[0]
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


def unweighted(model, *given):
    return {name: x for name, (_, x) in model.losses(*given).items()}


class Case:
    def __init__(self, env, settings):
        learner, state, self.trials = prepared("varibad", env, EVERY_TERM | settings, count=4)
        # Large weights, so that every input matters to the loss.
        rng, policy = np.random.default_rng(1), state.policy
        self.model = jax.tree.map(lambda x: x + 0.1 * rng.normal(size=x.shape), policy.belief_model)
        self.normaliser, self.spec, self.terms = policy.normaliser, learner.spec, self.model.terms
        self.config, self.decoder = learner.config.belief, learner.config.decoder
        self.draw = self.model.draw(self.trials, jax.random.key(0))

    def losses(self, trials=None, draw=None):
        given = (self.model, self.normaliser, trials or self.trials, draw or self.draw)
        return jax.tree.map(float, jax.jit(unweighted)(*given))

    def by_double_loop(self):
        totals = []
        for row, length in enumerate(np.asarray(self.trials.valid).sum(axis=1)):
            steps = jax.tree.map(lambda leaf, row=row: np.asarray(leaf[row]), self.trials.steps)
            inputs = jax.device_get(self.normaliser.of_steps(steps))
            at = [{name: x[j] for name, x in inputs.items()} for j in range(length)]
            (carry, hidden), before, total = self.model.history.start(), (0, 1), {}
            for t in range(length + 1):
                if t:
                    starts = np.array(t == 1 or steps.episode_end[t - 2])
                    carry, hidden = self.model.history.step(
                        carry, hidden, at[t - 1], starts, steps.episode_end[t - 1]
                    )
                mean, log_std = map(np.asarray, self.model.posterior(hidden))
                std = np.exp(log_std)
                z, terms = np.concatenate([mean, 2 * log_std]), []
                if self.config.latent == "stochastic":
                    z = mean + std * np.asarray(self.draw.noise[row, t])
                    cross = np.log(2 * np.pi * before[1] ** 2) / 2
                    cross += (std**2 + (mean - before[0]) ** 2) / (2 * before[1] ** 2)
                    terms.append(("kl", (cross - stats.norm(mean, std).entropy()).sum()))
                    before = (mean, std) if self.config.prior == "previous" else before
                share = 1 / length if self.config.reduction == "mean" else 1
                for j in range(t if self.config.decode == "past" else length):
                    terms += [(k, share * x) for k, x in self.step_losses(z, steps, j, at[j])]
                for name, term in terms + self.task_losses(z, row):
                    term /= length + 1 if self.config.reduction == "mean" else 1
                    total[f"loss/{name}"] = total.get(f"loss/{name}", 0) + float(term)
            totals.append(total)
        return {name: np.mean([total[name] for total in totals]) for name in totals[0]}

    def step_losses(self, z, steps, j, inputs):
        config, one = self.decoder, {name: x[None] for name, x in inputs.items()}
        if config.reward != "none":
            network = self.terms["reward"].network
            if config.reward_heads == "state":
                x, y = steps.next_observation[j].astype(int)
                output = network(z).reshape(3, 3, -1)[x, y]
            elif config.reward_heads == "action":
                output = network(z).reshape(3, -1)[int(steps.action[j, 0])]
            else:
                output = network(z[None], one)[0, 0]
            which = np.abs(np.array(self.spec.reward_values) - steps.reward[j]).argmin()
            yield (
                "reward",
                {
                    "squared": lambda: (output[0] - inputs["reward"][0]) ** 2,
                    "bernoulli": lambda: -stats.bernoulli.logpmf(which, expit(float(output[0]))),
                    "categorical": lambda: -np.log(softmax(output)[which]),
                }[config.reward](),
            )
        if config.state != "none":
            output = np.asarray(self.terms["state"].network(z[None], one)[0, 0])
            target = inputs[config.state_target]
            if config.state == "deterministic":
                yield "state", np.mean((output - target) ** 2)
            else:
                mean, raw = np.split(output, 2)
                yield "state", -stats.norm.logpdf(target, mean, 0.05 + np.log1p(np.exp(raw))).mean()

    def task_losses(self, z, row):
        if "task" not in self.terms:
            return []
        output = np.asarray(self.terms["task"].network(z))
        if self.decoder.task == "id":
            return [("task", -np.log(softmax(output)[self.trials.task_id[row]]))]
        return [("task", np.mean((output - self.trials.task[row]) ** 2))]


SMALL_GRID = {"env.size": 3, "env.episodes_per_trial": 2, "env.max_episode_steps": 6}
VARIANTS = [
    (Doors, {"decoder.task": "description"}),
    (
        Doors,
        {"decoder.reward": "categorical", "decoder.state": "gaussian", "belief.prior": "fixed"},
    ),
    (
        Doors,
        {"belief.decode": "past", "belief.reduction": "mean", "decoder.reward_heads": "action"},
    ),
    (Doors, {"belief.latent": "deterministic", "decoder.state_target": "next_state"}),
    ("gridworld", SMALL_GRID | {"decoder.task": "id"}),
]


@pytest.mark.parametrize(("env", "settings"), VARIANTS)
def test_loss_matches_a_double_loop(env, settings):
    case = Case(env, settings)
    assert case.losses() == pytest.approx(case.by_double_loop(), rel=2e-4)


def test_duplicating_the_batch_or_changing_the_padding_changes_nothing():
    case = Case(Doors, {"decoder.task": "description"})
    trials, expected = case.trials, pytest.approx(case.losses(), rel=1e-5)
    twice = jax.tree.map(lambda x: jnp.concatenate([x, x]), trials)
    draw = case.model.draw(twice, jax.random.key(0))
    assert (
        case.losses(twice, draw._replace(noise=jnp.concatenate([case.draw.noise] * 2))) == expected
    )
    assert not trials.valid.all()
    steps = trials.steps._replace(
        reward=jnp.where(trials.valid, trials.steps.reward, 7.0),
        next_observation=jnp.where(trials.valid[..., None], trials.steps.next_observation, -3.0),
    )
    assert case.losses(trials._replace(steps=steps)) == expected


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_subsampled_terms_average_to_their_share_of_the_full_loss(reduction):
    case = Case(Doors, {"belief.reduction": reduction})
    lengths = np.asarray(case.trials.valid).sum(axis=1)
    assert lengths.min() < 12
    trials = jax.tree.map(lambda leaf: leaf[lengths.argmin()][None], case.trials)
    length, few = lengths.min(), dataclasses.replace(case.config, beliefs=3, transitions=5)

    def average(config):
        def once(key):
            model = case.model.replace(config=config)
            return unweighted(model, case.normaliser, trials, model.draw(trials, key))

        losses = jax.jit(jax.vmap(once))(jax.random.split(jax.random.key(0), 4000))
        return {name: float(values.mean()) for name, values in losses.items()}

    full, sampled = average(case.config), average(few)
    beliefs, steps = (3 / (length + 1), 5 / length) if reduction == "sum" else (1, 1)
    assert sampled["loss/kl"] == pytest.approx(beliefs * full["loss/kl"], rel=1e-4)
    for name in ("loss/reward", "loss/state"):
        assert sampled[name] == pytest.approx(beliefs * steps * full[name], rel=0.02)


def test_the_kl_has_a_finite_gradient_after_a_leap_of_an_unbounded_memory():
    posterior = GaussianPosterior(np.random.default_rng(0), 4, 2, "previous")
    summaries = jnp.array([[[0.0] * 4, [300.0] * 4, [-300.0] * 4]])
    drawn = subsample(jax.random.key(0), jnp.array([3]), 3, None)

    def kl(posterior):
        return posterior.beliefs_and_kl(summaries, jnp.ones((1, 2), bool), drawn, None)[1]["kl"][1][
            0
        ]

    assert np.isfinite(jnp.linalg.norm(jax.grad(kl)(posterior).head.weight))
