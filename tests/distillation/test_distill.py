import base64
import io
import itertools
import json
import re
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import ledge
import numpy as np
import onnx
import pytest
from helpers import assert_same_run, flags, refusal
from PIL import Image

import beliefrl
from beliefrl.cli.main import main
from beliefrl.distillation.teachers import find_teacher
from beliefrl.store.folder import Folder
from beliefrl.store.metrics import read_columns
from beliefrl.training.setup import plan

LEDGE = Path(ledge.__file__)
SMALL = {
    "run.frames": 2400,
    "run.evaluations": 4,
    "run.keep_agents": 1,
    "run.workers": 0,
    "latent.bits": 3,
    "latent.layers": 16,
    "latent.encoder_layers": 16,
    "latent.stack": 2,
    "replay.capacity": 1024,
    "steps.updates": 64,
    "steps.learning_rate": 0.01,
}
LABELS = f"""
function = "{LEDGE.as_posix()}:labels"
reward_range = [-1, 0]
unsafe = "obs[0] <= -2"
goal = "obs[0] >= 2 and reward < 0"
flying = "sin(obs[0]) > 1"
"""
PROPERTIES = ['P=? [F "unsafe"]', 'P>=0.9 [F<=2 "goal"]', 'P=? [G !"slipped"]', 'P=? [F "flying"]']


def command(folder, *more):
    (folder / "labels.toml").write_text(LABELS)
    given = ["--teacher", f"{LEDGE}:teacher", "--labels", str(folder / "labels.toml")]
    given += ["--evaluation-env", f"{LEDGE}:family"]
    return ["distill", f"{LEDGE}:steadier", *given, "--out", str(folder / "run"), *more]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distilled")
    main(command(folder, "--quiet", *flags(SMALL)))
    return folder / "run"


@pytest.fixture(scope="module")
def certificate(run):
    return beliefrl.certify(run, PROPERTIES, precision=0.08, model_episodes=1024, progress=False)


def exact(agent):
    """The chances of the properties, and the return, over every pattern of slips."""
    totals = np.zeros(5)
    for slips in itertools.product((False, True), repeat=ledge.STEPS):
        places = [0]
        agent.new_task()
        for slipped in slips:
            step = 1 if agent.act(np.array([places[-1]], "f")) == 2 else -1
            places.append(places[-1] + (-step if slipped else step))
            agent.observe(np.array([places[-1]], "f"), -1.0, False)
            if places[-1] == 2:
                break
        steps = len(places) - 1
        outcome = [min(places) <= -2, 2 in places[:3], not any(slips[:steps]), False, -steps]
        totals += np.where(slips, ledge.SLIP, 1 - ledge.SLIP).prod() * np.array(outcome)
    return totals


def test_the_certificate_holds_for_the_loaded_and_the_exported_controller(
    run, certificate, tmp_path
):
    beliefrl.export(run, out=tmp_path / "export")
    exported = runpy.run_path(str(tmp_path / "export" / "agent.py"))["Agent"]()
    true = exact(beliefrl.load(run))
    np.testing.assert_array_equal(exact(exported), true)
    assert true[:3] == pytest.approx([0.14, 0.49, 0.49], abs=0.01)
    for claim, value in zip((*certificate.properties, certificate.trial_return), true, strict=True):
        assert claim.low <= value <= claim.high
        assert claim.latent == pytest.approx(value, abs=0.05 * max(1, abs(value)))
    assert all(claim.high - claim.low <= 0.08 for claim in certificate.properties)
    assert certificate.properties[1].verdict == "fails"
    assert certificate.model["solver"].startswith("Storm")
    assert [message.split("'")[1] for message in certificate.warnings] == ["flying"]
    facts = json.loads((tmp_path / "export" / "agent.json").read_text())
    assert facts["controller"] == certificate.controller


def test_each_evaluation_measures_the_networks_errors_where_it_has_the_labels(run, tmp_path):
    assert "model/value_gap" not in read_columns(Folder(run).metrics_file)
    given = {"teacher": ledge.teacher, "labels": ledge.labels, "config": SMALL, "progress": False}
    columns = read_columns(
        Folder(beliefrl.distill(f"{LEDGE}:family", out=tmp_path, **given)).metrics_file
    )
    evaluated = np.isfinite(columns["eval/return"])
    for name in ("transition_loss", "reward_loss", "value_gap"):
        assert (np.isfinite(columns[f"model/{name}"]) == evaluated).all()


def test_json_the_built_in_solver_and_the_networks_model(run, certificate, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "run")
    asked = ["--property", PROPERTIES[0], "--property", PROPERTIES[1], "--episodes", "256"]
    main(["certify", str(copy), *asked, "--model", "network", "--solver", "builtin", "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert [claim["formula"] for claim in printed["properties"]] == PROPERTIES[:2]
    assert printed["properties"][1]["latent"] == pytest.approx(0.49, abs=0.2)
    assert (printed["episodes"], printed["controller"]) == (256, certificate.controller)
    assert (copy / "certificates" / "002" / "storm" / "mdp.tra").read_text().startswith("mdp\n")


def test_the_report_shows_the_certificate_a_counterexample_and_a_video(run, certificate, tmp_path):
    page = beliefrl.report(run, out=tmp_path / "page.html").read_text()
    for text in (certificate.controller, "vacuous", "The latent graph", "learned bits blue"):
        assert text in page
    assert "A real episode that satisfies the path of P=? [F &quot;unsafe&quot;]" in page
    video = base64.b64decode(re.search(r"image/gif;base64,([^\"]+)", page)[1])
    assert Image.open(io.BytesIO(video)).n_frames == ledge.STEPS + 1


def test_a_stopped_distillation_ends_like_an_unbroken_one(run, tmp_path, monkeypatch, capsys):
    reasons = iter([None] * 5 + ["a test"])
    with monkeypatch.context() as patched:
        patched.setattr("beliefrl.training.stopping.Stopper.reason", lambda self: next(reasons))
        main(command(tmp_path, *flags(SMALL)))
    assert "The label 'flying' never fired" in capsys.readouterr().err
    assert not beliefrl.Run(tmp_path / "run").finished
    beliefrl.resume(tmp_path / "run", progress=False)
    assert_same_run(run, tmp_path / "run")
    assert len([*(run / "agents").glob("0*")]) <= 2


def test_the_latent_environment_plays_like_the_controller(run):
    env, agent = (
        beliefrl.LatentEnv(gym.wrappers.TimeLimit(ledge.Ledge(), 6), run),
        beliefrl.load(run),
    )
    assert env.bit_names == ("unsafe", "goal", "flying", "bit 0", "bit 1", "bit 2")
    for seed in range(8):
        (bits, info), over = env.reset(seed=seed), False
        agent.new_task()
        while not over:
            assert info["latent_action"] + 1 == agent.act(info["observation"])
            bits, reward, terminated, truncated, info = env.step(info["latent_action"])
            agent.observe(info["observation"], reward, over := terminated or truncated)
            assert bits in env.observation_space
            assert bits[:2].tolist() == [info["observation"][0] <= -2, terminated]


def test_an_agent_with_a_belief_is_certified_over_whole_trials(tiny_run, tmp_path):
    teacher = shutil.copytree(tiny_run, tmp_path / "teacher")
    settings = SMALL | {"run.frames": 7680, "run.trials_per_iteration": 8, "latent.stack": 1}
    distilled = beliefrl.distill(
        "gridworld",
        teacher=teacher,
        labels=lambda observation, reward, info: {"goal": info["success"]},
        out=tmp_path / "run",
        config=settings,
        progress=False,
    )
    original = beliefrl.load(teacher, checkpoint="best")
    shutil.rmtree(teacher)
    certificate = beliefrl.certify(distilled, 'P=? [F "goal"]', episodes=256, progress=False)
    agent, cell, visited = beliefrl.load(distilled), np.zeros(2, int), set()
    env = plan("varibad", "gridworld", "default", 0, {}).env
    beliefrl.export(distilled, out=tmp_path / "export")
    exported = runpy.run_path(str(tmp_path / "export" / "agent.py"))["Agent"]()
    for each in (agent, original, exported):
        each.new_task()
    # Until it is paid, it walks the same path whatever the goal.
    for step in range(1, 61):
        original.act(cell)
        action = agent.act(cell)
        assert action == exported.act(cell)
        cell = np.array(env.step(np.full(2, -1), cell, action, None)[0])
        visited.add(tuple(cell))
        for each in (agent, original, exported):
            each.observe(cell, -0.1, step % 15 == 0, action=action)
        cell = cell * (step % 15 > 0)
    np.testing.assert_allclose(agent.belief.mean, original.belief.mean, atol=1e-5)
    found = np.mean([tuple(goal) in visited for goal in env.tasks("test")])
    assert certificate.unit == "trials"
    assert certificate.properties[0].low <= found <= certificate.properties[0].high
    with pytest.raises(beliefrl.UsageError, match="Give it again with labels="):
        beliefrl.certify(tmp_path / "run")


def linear_onnx(path, weights, batch):
    ports = [
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [*batch, size])
        for name, size in zip("xy", np.shape(weights), strict=True)
    ]
    node = onnx.helper.make_node("MatMul", ["x", "w"], ["y"])
    constant = onnx.numpy_helper.from_array(np.array(weights, "f"), "w")
    graph = onnx.helper.make_graph([node], "g", ports[:1], ports[1:], [constant])
    opsets = [onnx.helper.make_opsetid("", 18)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def advice(teacher, env, observations):
    spec = plan("memoryless", env, "default", 0, {"run.workers": 0}).record.spec
    return (
        find_teacher(teacher)
        .controller.policy(spec)
        .adviser.advise(np.array(observations, "f"))
        .tolist()
    )


@pytest.mark.parametrize("batch", [["n"], [1], []])
def test_onnx_teachers_give_scores_or_actions(batch, tmp_path):
    scores = linear_onnx(tmp_path / "scores.onnx", [[-1, 1]], batch)
    assert advice(scores, f"{LEDGE}:family", [[-3], [2]]) == [[0], [1]]
    torque = linear_onnx(tmp_path / "torque.onnx", [[0], [0], [1]], batch)
    assert advice(torque, "pendulum", [[0, 0, 1], [0, 0, -7]]) == [[0.5], [-1]]


def test_an_onnx_teacher_may_take_bytes_with_the_channels_first(tmp_path):
    helper, types = onnx.helper, onnx.TensorProto
    nodes = [helper.make_node("Cast", ["x"], ["real"], to=types.FLOAT)]
    nodes.append(helper.make_node("GlobalAveragePool", ["real"], ["y"]))
    given = helper.make_tensor_value_info("x", types.UINT8, ["n", 3, "rows", "columns"])
    made = helper.make_tensor_value_info("y", types.FLOAT, ["n", 3, 1, 1])
    graph, opsets = helper.make_graph(nodes, "g", [given], [made]), [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), tmp_path / "a.onnx")
    image = {"kind": "box", "shape": [4, 6, 3], "dtype": "uint8"}
    spec = plan("memoryless", "bandit", "default", 0, {"env.arms": 3}).record.spec
    policy = find_teacher(tmp_path / "a.onnx").controller.policy(
        replace(spec, observation_space=image)
    )
    assert policy.adviser.advise(np.tile(255 * np.eye(3), 24)).tolist() == [[0], [1], [2]]


def test_a_stable_baselines_file_teaches_with_a_warning(tmp_path, capsys):
    library = pytest.importorskip("stable_baselines3")
    observations = np.random.default_rng(0).normal(size=(20, 4)).astype("f")
    for algorithm in (library.DQN, library.A2C):
        model = algorithm("MlpPolicy", "CartPole-v1", seed=0)
        model.save(tmp_path / "model.zip")
        expected = model.predict(observations, deterministic=True)[0][:, None].tolist()
        assert advice(tmp_path / "model.zip", "cartpole", observations) == expected
        assert "pickles" in capsys.readouterr().err
        assert advice(model, "cartpole", observations) == expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"teacher": lambda observation: [1, 2]}, r"action has shape \(2,\)"),
        ({"teacher": lambda observation: 0}, "outside its discrete space"),
        ({"teacher": lambda observation: 1 / 0}, "ZeroDivisionError"),
        ({"teacher": "ONNX"}, "the 1 numbers of an observation"),
        ({"teacher": "RUN"}, "made for the observation space"),
        ({"teacher": "missing.onnx"}, "does not exist"),
        ({"labels": None}, "Give labels"),
        ({"labels": {"far": "obs[1] > 0"}}, "there are 1 entries"),
        ({"objective": "gan"}, "Unknown objective"),
        ({"evaluation_env": "cartpole"}, "must be the same"),
        ({"env": "gym:Blackjack-v1"}, "no time limit"),
    ],
)
def test_a_distillation_that_cannot_work_leaves_nothing(changes, cause, tiny_run, tmp_path):
    made = {"RUN": tiny_run, "ONNX": linear_onnx(tmp_path / "t.onnx", [[1], [1]], ["n"])}
    given = {"env": f"{LEDGE}:family", "teacher": ledge.teacher, "labels": {"a": "true"}} | changes
    given["teacher"] = made.get(given["teacher"], given["teacher"])
    with pytest.raises(beliefrl.UsageError, match=cause):
        beliefrl.distill(**given, out=tmp_path / "run", config={"run.workers": 0})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--property", 'P=? [F "unsave"]'], "Did you mean 'unsafe'"),
        (["--property", 'P=? [F "unsafe"'], "needs ]"),
        (["--reward-range", "0", "1", "--episodes", "256"], "of -1, outside the declared range"),
        (["--confidence", "99"], "confidence must be"),
    ],
)
def test_certify_refuses_and_gives_no_number(arguments, cause, run, capsys):
    before = [*(run / "certificates").glob("*")]
    assert cause in refusal(capsys, "certify", run, "--quiet", *arguments)
    assert [*(run / "certificates").glob("*")] == before


class Stubborn(ledge.Ledge):
    """Ignores its seed, and keeps its chance where no reseeding reaches."""

    def __init__(self):
        self.draws = itertools.cycle(np.random.default_rng(0).random(999).tolist())

    def step(self, action):
        self.slip = next(self.draws) < ledge.SLIP
        return super().step(action)


def test_certify_refuses_repeating_episodes_and_changed_labels(run):
    stubborn = beliefrl.TaskFamily(lambda task: Stubborn(), train_tasks=[()])
    with pytest.raises(beliefrl.UsageError, match="not independent"):
        beliefrl.certify(run, env=stubborn)
    with pytest.raises(beliefrl.UsageError, match="differ from the run's in their expressions"):
        beliefrl.certify(run, labels={"function": ledge.labels, "unsafe": "obs[0] <= -1"})


def test_a_run_that_is_not_distilled_has_its_familys_labels(tiny_run, capsys):
    assert "goal" in refusal(capsys, "certify", tiny_run, "--property", 'P=? [F "nothing"]')
