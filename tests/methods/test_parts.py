"""Parts compose, and a user's own get all that the built-in ones have."""

import itertools
import re
import runpy
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import targets
from helpers import ROOT, Doors, assert_same_run, request, same
from screens import PIXELS, SMALL, dots

import beliefrl
from beliefrl import extend
from beliefrl.agents.ppo_policy import PPOPolicy
from beliefrl.cli.main import main
from beliefrl.core.randomness import Stream, generator
from beliefrl.core.trials import blank_trials
from beliefrl.deploy.agent import load_stepwise
from beliefrl.methods.bimrl.policy import BIMRLPolicy
from beliefrl.nets.convolution import ConvNet
from beliefrl.settings.tree import override
from beliefrl.store.agents import policy_hash, rebuild_learner
from beliefrl.store.folder import Folder
from beliefrl.store.metrics import read_columns
from beliefrl.training.setup import plan
from beliefrl.training.stopping import Stopper

KEY = jax.random.key(0)
SHORT = {"run.frames": 600, "run.trials_per_iteration": 8, "run.evaluations": 2}
SHORT |= {"run.evaluation_trials": 8, "run.workers": 0}
EXAMPLES = {
    "leaky_memory.py:LEAKY": {"leaky.decay": 0.9},
    "reward_loss.py:PREDICTIVE": {"mean_reward.weight": 0.5},
    "fourier_encoder.py:FOURIER": {"fourier.waves": 3},
}


class Pair(extend.SequenceModel):
    """Its carry is no vector, and its summary is narrower than the settings ask."""

    layer: extend.Linear

    def __init__(self, rng, settings, sizes):
        self.size, self.layer = 6, extend.Linear(rng, sizes.inputs, 3)

    def start(self):
        return {"sum": jnp.zeros(3), "most": jnp.zeros(3), "count": jnp.zeros((), int)}

    def step(self, carry, x):
        y, count = jax.nn.gelu(self.layer(x)), carry["count"] + 1
        carry = {"sum": carry["sum"] + y, "most": jnp.maximum(carry["most"], y), "count": count}
        return carry, jnp.concatenate([carry["sum"] / count, jax.nn.softplus(carry["most"])])


class Nothing(extend.LossTerm):
    def __init__(self, rng, settings, sizes):
        pass

    def __call__(self, batch):
        return {"nothing": (1.0, batch.latent.sum())}


def assert_export_agrees(run, out, observations, **named):
    folder = beliefrl.export(run, out=out, **named)
    agents = [beliefrl.load(run, **named), runpy.run_path(str(folder / "agent.py"))["Agent"]()]
    for agent in agents:
        agent.new_task()
    for before, after in itertools.pairwise(observations):
        np.testing.assert_allclose(*(agent.act(before) for agent in agents), atol=1e-4)
        for agent in agents:
            agent.observe(after, 0.5, False)
    np.testing.assert_allclose(*(x._vectors["memory"] for x in agents), atol=1e-3)


@pytest.mark.parametrize(
    "example", [pytest.param(x, marks=[pytest.mark.slow] * ("leaky" not in x)) for x in EXAMPLES]
)
def test_an_example_gets_flags_resuming_a_report_and_an_export(example, tmp_path, capsys):
    method, ((setting, value),) = f"{ROOT}/examples/{example}", EXAMPLES[example].items()
    assert len(Path(method.rpartition(":")[0]).read_text().splitlines()) <= 30
    with pytest.raises(SystemExit, match="0"):
        main(["train", method, "bandit", "--help"])
    assert re.search(rf"--{setting.replace('_', '-')} \w+\n +[A-Z]", capsys.readouterr().out)
    given = {"config": SHORT | {setting: value}, "progress": False}
    whole = beliefrl.train(method, "targets:host_continuous", out=tmp_path / "whole", **given)
    assert Folder(whole).read_record().settings[setting] == value
    with pytest.MonkeyPatch.context() as patch:
        reasons = iter([None, None, "asked"])
        patch.setattr(Stopper, "reason", lambda self: next(reasons))
        run = beliefrl.train(method, "targets:host_continuous", out=tmp_path / "run", **given)
    assert not run.finished
    assert_same_run(beliefrl.resume(run, method=method, progress=False), whole)
    page = beliefrl.report(run, method=method).read_text(encoding="utf-8")
    assert "<img" in page and setting in page
    assert ("loss/mean_reward" in read_columns(run.path / "metrics.csv")) == ("loss" in example)
    space = targets.InPython("continuous", 0).observation_space
    space.seed(0)
    assert_export_agrees(
        run, tmp_path / "export", [space.sample() for _ in range(4)], method=method
    )


def test_the_manual_shows_the_example_as_it_is():
    code = (ROOT / "examples" / "leaky_memory.py").read_text().split("\n", 2)[2]
    assert code in (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")


def memories_of(tree):
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, extend.SequenceModel))
    return [node for node in nodes if isinstance(node, extend.SequenceModel)]


@pytest.mark.parametrize(
    ("base", "form"),
    [
        ("varibad-off-policy", "discrete"),
        ("mql", "continuous"),
        *(pytest.param(x, "continuous", marks=pytest.mark.slow) for x in ("rl2", "ldm", "sdvt")),
        pytest.param("varibad-off-policy", "continuous", marks=pytest.mark.slow),
    ],
)
def test_any_memory_learns_under_any_algorithm(base, form, tmp_path):
    method, env = extend.with_parts(base, pair=Pair), f"targets:compiled_{form}"
    run = beliefrl.train(method, env, out=tmp_path / "run", config=SHORT, progress=False)
    learner = rebuild_learner(Folder(run).read_record(), method)[1]
    first = memories_of(learner.policy(learner.init(generator(0, Stream.INIT))))
    last = memories_of(load_stepwise(run, None, method).policy)
    assert last and all(
        type(x) is Pair and not same(x, y) for x, y in zip(first, last, strict=True)
    )
    space = targets.InPython(form, 0).observation_space
    space.seed(0)
    assert_export_agrees(
        run, tmp_path / "export", [space.sample() for _ in range(4)], method=method
    )


class Attention(extend.SequenceModel):
    """Equinox's own layers hold functions and numbers beside their weights."""

    attend: eqx.nn.MultiheadAttention
    embed: eqx.nn.MLP

    def __init__(self, rng, settings, sizes):
        keys = jax.random.split(jax.random.key(rng.integers(2**31)))
        self.size, self.embed = 4, eqx.nn.MLP(sizes.inputs, 4, 8, 1, key=keys[0])
        self.attend = eqx.nn.MultiheadAttention(2, 4, key=keys[1])

    def start(self):
        return jnp.zeros((3, 4))

    def step(self, carry, x):
        window = jnp.roll(carry, 1, axis=0).at[0].set(self.embed(x))
        return window, self.attend(window[:1], window, window)[0]


@pytest.mark.slow
def test_stock_equinox_layers_train_resume_and_export(tmp_path):
    method, env = extend.with_parts("rl2", attention=Attention), "targets:compiled_continuous"
    run = beliefrl.train(method, env, out=tmp_path / "run", config=SHORT, progress=False)
    before = load_stepwise(run, None, method).policy
    beliefrl.resume(run, frames=run.frames + 1, method=method, progress=False)
    (old,), (new,) = memories_of(before), memories_of(load_stepwise(run, None, method).policy)
    assert not same(jax.tree.leaves(old), jax.tree.leaves(new))
    space = targets.InPython("continuous", 0).observation_space
    assert_export_agrees(run, tmp_path / "x", [space.sample() for _ in range(5)], method=method)


def test_an_edit_to_a_part_is_told_when_its_run_is_loaded_or_played(tmp_path, capsys):
    file = tmp_path / "mine.py"
    file.write_text(source := (ROOT / "examples" / "leaky_memory.py").read_text())
    method, settings = f"{file}:LEAKY", SHORT | {"run.frames": 1, "run.evaluations": 1}
    run = beliefrl.train(method, "targets:host_continuous", out=tmp_path / "run", config=settings)
    for edited in (False, True):
        file.write_text(source.replace("1 + jnp", "9 + jnp") if edited else source)
        for use in (beliefrl.load, partial(beliefrl.evaluate, trials=2)):
            capsys.readouterr()
            use(run, method=method)
            told = "mine.py (method) has changed since training, in LeakySum"
            assert (told in capsys.readouterr().err) == edited


def test_shifted_slices_convolve_as_xla_does():
    rng = np.random.default_rng(0)
    network, images = ConvNet(rng, (18, 17, 3), 4), rng.integers(256, size=(2, 18, 17, 3))
    np.testing.assert_allclose(network(images, in_scan=True), network(images), atol=1e-5)
    assert network(images).any()


def test_the_elbo_alone_trains_convolutions_that_act_in_workers_and_export(tmp_path):
    settings = SHORT | {"encoder.observation": "convolutional", "belief.policy_gradient": False}
    settings |= {"belief.batch_trials": 2, "run.frames": 200}
    with closing(setup := plan("varibad", dots(), "default", 0, settings)):
        policy = setup.learner.init(generator(0, Stream.INIT)).policy
        trials = setup.collector.collect(policy, request(4, tasks=2))
        assert all(x.by_trial for x in setup.collector._actors._known.values())
    hidden = policy.belief_model.summaries(policy.normaliser, trials.steps)[:, :-1]
    np.testing.assert_allclose(
        trials.extras.memory.hidden[trials.valid], hidden[trials.valid], atol=1e-4
    )
    run = beliefrl.train("varibad", dots(), out=tmp_path / "run", config=settings, progress=False)
    trained = load_stepwise(run, None, None).policy
    assert not same(*(x.belief_model.observation_encoder.convolutions for x in (policy, trained)))
    assert trained.input_sizes()["state"] == 50 + 1
    seen = [dots().make_env(1).reset(seed=seed)[0] for seed in range(4)]
    assert_export_agrees(run, tmp_path / "export", seen)


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        ("dqn", "bebold"),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in [
                *itertools.product(
                    ("memoryless", "oracle", "sac", "mql", "drqv2", "ldm"), ["bebold"]
                ),
                *itertools.product(("sdvt", "varibad-off-policy"), ["curiosity"]),
            ]
        ),
    ],
)
def test_a_bonus_changes_what_any_method_learns(method, kind, tmp_path):
    env = {"dqn": "targets:compiled_discrete", "drqv2": dots()}.get(
        method, "targets:compiled_continuous"
    )
    settings = {"mql": SMALL, "drqv2": PIXELS}.get(method, SHORT) | {"bonus.kind": kind}
    runs = [
        beliefrl.train(method, env, out=tmp_path / str(x), config=settings | {"bonus.weight": x})
        for x in (0, 5)
    ]
    unpaid, paid = (np.nanmax(read_columns(x.path / "metrics.csv")["bonus/return"]) for x in runs)
    assert unpaid == 0 < paid
    assert len({policy_hash(load_stepwise(x, None, None).policy) for x in runs}) == 2


def test_a_replay_pays_the_bonus_in_targets_and_hides_it_from_the_context():
    settings = SMALL | {"bonus.kind": "bebold", "acting.repeat": 2}
    setup = plan("mql", "targets:compiled_continuous", "default", 0, settings)
    learner, replay = setup.learner, setup.learner.new_replay()
    trials = setup.collector.collect(
        learner.policy(learner.init(np.random.default_rng(0))), request(2)
    )
    replay.add(trials, 100.0 * np.asarray(trials.valid, np.float32))
    plain, paid = (replay.batch(replay.decisions(), 1, 0.9, x) for x in ((1, 0), (2, 0.5)))
    assert same(plain.inputs, paid.inputs) and plain.reward.sum() == pytest.approx(
        float(trials.steps.reward.sum()), rel=1e-5
    )
    assert (paid.reward - 2 * plain.reward).sum() == pytest.approx(
        50 * int(trials.valid.sum()), rel=1e-5
    )


class Wide(Pair):
    def step(self, carry, x):
        return carry, jnp.zeros(7)


class Forgetful(Pair):
    def step(self, carry, x):
        return carry["sum"], jnp.zeros(6)


class Unfrozen(Pair):
    @dataclass
    class Settings:
        rate: float = 0.1


class Untrainable(Pair):
    def __init__(self, rng, settings, sizes):
        self.size, self.layer = 6, jnp.arange(3)


@pytest.mark.parametrize(
    ("base", "parts", "settings", "words"),
    [
        ("memoryless", {"pair": Pair}, {}, "Pair cannot be added: this method has no memory"),
        ("rl2", {"term": Nothing}, {}, "Nothing cannot be added: this method learns no belief"),
        ("mql", {"pair": Pair}, {"context.steps": 0}, "there is no context"),
        (
            "varibad",
            {"pair": Pair},
            {"encoder.cell": "modular"},
            "cell = modular asks for another memory",
        ),
        ("varibad", {"one": Pair, "two": Pair}, {}, "one SequenceModel. Choose one or two"),
        ("varibad", {"ppo": Pair}, {}, "already has something named ppo"),
        ("varibad", {"pair": dict}, {}, "pair must be a subclass of SequenceModel"),
        ("varibad", {"pair": Unfrozen}, {}, "needs @dataclass(frozen=True)"),
        ("varibad", {"pair": Wide}, {}, "its size is 6, but its output has the shape (7,)"),
        ("varibad", {"pair": Forgetful}, {}, "step must return a carry like start's"),
        ("varibad", {"pair": Untrainable}, {}, "self.layer must be floats, or a tuple"),
        ("varibad", {"term": Nothing}, {}, "one value for each trial and belief"),
        ("varibad", {}, {"encoder.observation": "convolutional"}, "needs images"),
        ("varibad", {}, {"encoder.observation": "grid"}, "one grid of at least 3 by 3"),
        ("sac", {}, {"bonus.kind": "curiosity"}, "Curiosity needs a belief model"),
        ("borel", {}, {"bonus.kind": "bebold"}, "borel never acts while it learns"),
    ],
)
def test_what_cannot_combine_is_refused_with_its_reason(base, parts, settings, words):
    spec = plan("memoryless", "targets:compiled_continuous", "default", 0, {}).record.spec
    with pytest.raises(beliefrl.UsageError, match=re.escape(words)):
        method = extend.with_parts(base, **parts)
        learner = method.build(override(method.defaults(spec), settings), spec)
        policy = learner.policy(learner.init(np.random.default_rng(0)))
        jax.eval_shape(policy.belief_losses, blank_trials(spec, 2), KEY)


class Summed(extend.SequenceModel):
    layer: extend.Linear

    def __init__(self, rng, settings, sizes):
        self.size, self.layer = 4, extend.Linear(rng, sizes.inputs, 4)

    def step(self, carry, x):
        return (carry + self.layer(x),) * 2

    def unroll(self, x, backprop_steps=None):
        return self.layer(x).cumsum(axis=1)


class AcrossTrials(Summed):
    def unroll(self, x, backprop_steps=None):
        return self.layer(x).cumsum(axis=0)


SUMMED, ACROSS = (extend.with_parts("rl2", own=kind) for kind in (Summed, AcrossTrials))


def test_an_unroll_that_differs_from_step_is_refused_before_a_study_starts(tmp_path):
    study = {"methods": ["rl2", f"{__name__}:ACROSS"], "envs": ["bandit"], "seeds": [0]}
    with pytest.raises(beliefrl.UsageError, match="unroll must give what step gives"):
        beliefrl.study(study, out=tmp_path / "study", progress=False)
    assert not (tmp_path / "study" / "runs").exists()


def test_a_run_refuses_a_variant_whose_weights_would_fit(tmp_path):
    run = beliefrl.train(SUMMED, "bandit", out=tmp_path / "run", config=SHORT, progress=False)
    assert beliefrl.load(run, method=SUMMED)
    for other, named in ((ACROSS, "own=AcrossTrials"), ("rl2", "none")):
        with pytest.raises(beliefrl.UsageError, match=rf"own=Summed.*\({named}\)"):
            beliefrl.load(run, method=other)
    with pytest.raises(beliefrl.UsageError, match="with_parts"):
        beliefrl.load(run, method=Summed)


def test_only_a_method_with_bimrl_s_parts_on_has_its_policy():
    def policy(method, settings):
        learner = plan(method, Doors(), "default", 0, settings).learner
        return type(learner.policy(learner.init(np.random.default_rng(0))))

    assert {policy(x, {}) for x in ("varibad", "rl2", "memoryless", "sdvt")} == {PPOPolicy}
    assert policy("varibad", {"core.levels": "control"}) is policy("bimrl", {}) is BIMRLPolicy


@pytest.mark.parametrize("env", ["gridworld", "gym:Pendulum-v1"])
def test_varibad_s_help_is_short_and_the_rest_is_one_flag_away(env, capsys):
    def listed(flag):
        with pytest.raises(SystemExit, match="0"):
            main(["train", "varibad", env, flag])
        return re.findall(r"^  --(\S+)", capsys.readouterr().out, re.MULTILINE)

    few, every = listed("--help"), listed("--help-all")
    assert len(few) <= 70 and {"run.frames", "ppo.learning-rate", "belief.kl-weight"} < set(
        few[:10]
    )
    settings = plan("varibad", "gridworld", "default", 0, {}).record.settings
    assert {x.replace("-", "_") for x in every} > settings.keys() > {"core.levels"}
