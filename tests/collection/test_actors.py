"""A policy in NumPy acts as it does in JAX, and the same wherever its trial is played."""

import dataclasses
import re
import time
from contextlib import closing

import equinox as eqx
import host_envs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Scripted, request
from jax import export

import beliefrl
from beliefrl.cli.main import main
from beliefrl.collection.translating import NotByTrial, translate
from beliefrl.core.policy import Percept
from beliefrl.envs.host.pool import start_pool
from beliefrl.methods.registry import CONTROLLERS_NAME
from beliefrl.reporting.source import RunData
from beliefrl.training.setup import plan

RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(size=(4, 6, 5)).astype("f")
KERNEL = RNG.normal(size=(3, 2, 1, 4)).astype("f")
LAST = ("NHWC", "HWIO", "NHWC")
FUNCTIONS = {
    "layer": lambda w, x: jnp.tanh(x @ w[0] + w[1, 0]) / jax.nn.softplus(x[2]),
    "products": lambda w, x: jnp.einsum("aij,i->ja", w, x) @ jnp.outer(x[:4], x),
    "attention": lambda w, x: jnp.einsum("ai,aj,ak->kij", *jnp.split(x @ w, [2, 3], axis=1)),
    "choice": lambda w, x: (jax.nn.one_hot(x.argmax(), 6), jax.nn.log_softmax(x), x.argmin() % 4),
    "indexing": lambda w, x: (w[x[:4].argmax()] * x[x.argmin()], x[::2], x[jnp.int32(9 * x[:2])]),
    "shapes": lambda w, x: jnp.stack([x.reshape(2, 3).T, jnp.ones((3, 2)), w[0, :3, :2]], 1),
    "logic": lambda w, x: (jnp.where((x > 0) & ~(x > 1), x**3, -x), (x > 0).any(), x.astype(int)),
    "smooth": lambda w, x: (jax.nn.gelu(x, False), jax.nn.sigmoid(x), jax.lax.rsqrt(1 + x * x)),
    "constant": lambda w, x: (jnp.zeros(3), w.sum(axis=(0, 2)), jnp.arange(4)),
    "convolution": lambda w, x: jax.lax.conv_general_dilated(
        jnp.outer(x, x)[None, ..., None], KERNEL, (2, 1), "SAME", dimension_numbers=LAST
    ),
}


def in_numpy(function, trials, may_use_jax=False):
    rows = jax.ShapeDtypeStruct((trials, 6), np.float32)
    return translate(jax.make_jaxpr(function)(WEIGHTS, rows), 1, may_use_jax).bind([WEIGHTS])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_program_gives_jaxs_values_and_each_trial_the_same_bits_in_any_batch(name):
    function, rows = jax.vmap(FUNCTIONS[name], (None, 0)), RNG.normal(size=(37, 6)).astype("f")
    call = in_numpy(function, *export.symbolic_shape("b"))
    whole, expected = call(37, rows), jax.tree.leaves(function(jnp.asarray(WEIGHTS), rows))
    for found, value in zip(whole, expected, strict=True):
        assert (found.shape, found.dtype) == (value.shape, value.dtype)
        np.testing.assert_allclose(found, value, rtol=1e-4, atol=1e-5)
    for part in (slice(3, 4), slice(5, 22), slice(0, 0)):
        for found, value in zip(call(len(rows[part]), rows[part]), whole, strict=True):
            np.testing.assert_array_equal(found, value[part])


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: x - x.mean(axis=0, keepdims=True),
        lambda w, x: x @ (x.T @ x),
        lambda w, x: x[::-1],
        lambda w, x: x[jnp.int32(x[:, 0] > 0)],
        lambda w, x: x + jnp.arange(x.shape[0])[:, None],
        lambda w, x: jnp.sort(x),
    ],
)
def test_what_mixes_trials_or_needs_jax_is_computed_for_the_whole_batch(function):
    with pytest.raises(NotByTrial):
        in_numpy(function, *export.symbolic_shape("b"))
    rows = RNG.normal(size=(5, 6)).astype("f")
    (found,) = in_numpy(function, 5, may_use_jax=True)(5, rows)
    np.testing.assert_allclose(found, function(WEIGHTS, jnp.asarray(rows)), rtol=1e-4, atol=1e-5)


METHODS = [
    ("varibad", "discrete", {}),
    ("sdvt", "continuous", {}),
    ("ldm", "continuous", {}),
    ("bimrl", "discrete", {"preset": "full"}),
    ("mql", "continuous", {}),
    ("drqv2", "images", {}),
    (CONTROLLERS_NAME, "continuous", {"run.train_tasks": 4}),
]


@pytest.mark.parametrize(("method", "form", "settings"), METHODS)
def test_a_method_acts_as_in_jax_with_any_workers(method, form, settings):
    settings, batches = settings | {"run.trials_per_iteration": 8}, []
    preset, env = settings.pop("preset", "default"), f"targets:host_{form}"
    for workers in (0, 3):
        with closing(setup := plan(method, env, preset, 0, settings | {"run.workers": workers})):
            state = setup.learner.init(np.random.default_rng(0))
            policy, asked = setup.learner.policy(state), request(8, tasks=4, deterministic=True)
            if (virtual := getattr(state, "virtual", None)) is not None:
                known = (jnp.float32(0.5), jnp.array([-9.0, 9.0]))
                virtual = eqx.tree_at(lambda x: (x.ratio, x.seen_range), virtual, known)
            batches.append(setup.collector.collect(policy, asked._replace(imagination=virtual)))
    jax.tree.map(np.testing.assert_array_equal, *batches)
    # Only LDM's imagined tasks blend the beliefs of other trials.
    assert [x.by_trial for x in setup.collector._actors._known.values()] == [method != "ldm"]

    trials = batches[0]
    felt = trials.steps._replace(reward=trials.info.get("imagined", trials.steps.reward))
    quiet = jnp.zeros(jax.eval_shape(lambda: policy.noise(jax.random.key(0), (1, 1))).shape[2:])

    def actions(steps, task_id, policy):
        def step(memory, at):
            action, _ = policy.act(memory, Percept(at.observation, task_id=task_id), quiet)
            return policy.observe(memory, at), action

        return jax.lax.scan(step, policy.start(), steps)[1]

    expected = jax.jit(jax.vmap(actions, (0, 0, None)))(felt, trials.task_id, policy)
    np.testing.assert_allclose(trials.steps.action[trials.valid], expected[trials.valid], atol=1e-4)


def test_a_batch_that_is_played_in_slices_is_the_same():
    def played(timeout):
        with closing(
            plan("memoryless", host_envs.doors(), "default", 0, {"run.workers": 2}).collector
        ) as each:
            each.options = dataclasses.replace(each.options, timeout=timeout)
            each._pool = start_pool(each.family, 2, 60)
            return each.collect(Scripted(jnp.full((12, 1), 2.0)), request(5))

    jax.tree.map(np.testing.assert_array_equal, played(60), played(1e-9))


def test_the_user_is_told_the_bare_rate_the_time_left_and_where_the_time_went(tmp_path, capsys):
    class Slow(host_envs.HostDoors):
        def step(self, action):
            time.sleep(0.002)
            return super().step(action)

    family = host_envs.doors(Slow)
    settings = {"run.workers": 0, "run.trials_per_iteration": 8, "run.evaluation_trials": 2}
    run = beliefrl.train("memoryless", family, out=tmp_path, frames=600, config=settings)
    assert re.search(r"return \S+ \(0:00:\d\d left\)", capsys.readouterr().err)
    beliefrl.resume(run, frames=run.frames + 1, progress=False)
    spent = RunData.read(run, None).spent
    assert spent["the simulator"] > 0.002 * run.frames and spent["acting"] < spent["the simulator"]
    assert "Where the time went" in beliefrl.report(run).read_text("utf-8")
    main(["check-env", "gym:CartPole-v1"])
    assert re.match(r"The bare simulator makes [\d,]+ steps a second", capsys.readouterr().out)
