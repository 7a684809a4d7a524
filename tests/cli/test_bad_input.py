import json
import shutil

import pytest
from helpers import assert_same_run, fingerprint, latest_checkpoint, refusal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import beliefrl


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("varibd gridworld", "Did you mean 'varibad'?"),
        ("varibad grid-world", "Did you mean 'gridworld'?"),
        ("varibad gridworld --preset papr", "Did you mean 'paper'?"),
        ("rl2 bandit --preset paper", "exists only for"),
        ("varibad gridworld --ppo.lerning-rate 0.1", "Did you mean 'ppo.learning_rate'?"),
        (
            "varibad gridworld --learning-rate 0.1",
            "'ppo.learning_rate' or 'belief.learning_rate' or 'bonus.learning_rate'",
        ),
        ("varibad gridworld --ppo.discount 1.5", "ppo.discount must be at least 0 and at most 1"),
        ("varibad gridworld --ppo.learning-rate nan", "must be a finite number"),
        ("varibad gridworld --ppo.epochs 1.5", "must be a whole number"),
        ("varibad gridworld --ppo.minibatches 7", "must divide"),
        ("varibad gridworld --frames 0", "frames must be at least 1"),
        ("varibad gridworld --seed -1", "seed must be at least 0"),
        ("varibad gridworld --max-seconds 0", "max_seconds must be above 0"),
        ("varibad gridworld --policy.inputs state belif", "Did you mean 'belief'?"),
        ("varibad gridworld --belief.buffer-trials 1e12", "memory"),
        ("varibad gridworld --run.train-tasks 5", "lists its own tasks"),
        ("varibad gridworld --config missing.toml", "Cannot read the config file"),
        ("varibad bandit --env.arms 1", "env.arms must be at least 2"),
        ("varibad bandit --env.arm 3", "Did you mean 'env.arms'?"),
        ("varibad bandit --decoder.task id", "needs a fixed set of tasks"),
        ("varibad point-robot --decoder.reward bernoulli", "reward_values"),
        ("varibad semicircle --decoder.reward-heads action", "needs a discrete action space"),
        ("varibad semicircle --policy.inputs exact_belief", "no exact belief"),
        ("rl2 gridworld --belief.kl-weight 1", "Unknown setting"),
        ("rl2 gridworld --policy.inputs belief", "learns no belief"),
        ("memoryless gridworld --policy.network hyper", "hyper needs"),
        ("bimrl bandit --core.active 5", "more than the 4 of core.modules"),
        ("bimrl bandit --core.levels control --core.top-down control", "no level above it"),
        ("bimrl bandit --core.levels value", "only through control"),
        ("bimrl bandit --core.levels world", "Nothing would train the world level"),
        ("bimrl bandit --recall.reconstruction-weight 1", "a loss on memory, and there is none"),
        ("bimrl bandit --recall.hebbian matrix", "filled from the episodic one"),
        ("bimrl bandit --recall.episodic true", "Add control to core.levels"),
        ("bimrl bandit --lookahead.targets state --lookahead.with-latent no", "world level"),
        ("bimrl bandit --bonus.kind curiosity --bonus.action-error 1", "no decoder predicts"),
        ("bimrl bandit --branches.evaluated exploitation", "no exploitation branch"),
        ("bimrl bandit --branches.exploit-share 1", "leaves one branch none"),
        ("bimrl bandit --policy.vision attention", "one grid"),
        ("rl2 bandit --bonus.kind curiosity", "needs a belief model"),
        ("bimrl minigrid:MiniGrid-MemoryS7", "Did you mean 'MiniGrid-MemoryS7-v0'?"),
        ("bimrl minigrid:CartPole-v1", "Unknown MiniGrid environment"),
        ("bimrl MiniGrid-MemoryS7-v0", "Write it as minigrid:"),
        ("oracle minigrid:MiniGrid-MemoryS7-v0 --run.workers 0", "not numbers"),
        ("memoryless nowhere.py:env", "there is no file"),
        ("memoryless json:dumps", "failed: TypeError"),
    ],
)
def test_train_refuses_before_writing(tmp_path, capsys, arguments, expected):
    assert expected in refusal(capsys, "train", *arguments.split(), "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_unknown_command(capsys):
    assert "Did you mean 'evaluate'?" in refusal(capsys, "evalute")


def test_an_occupied_output_is_never_overwritten(tmp_path, tiny_run, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    before = fingerprint(tiny_run) | fingerprint(tmp_path)
    train = ("train", "rl2", "bandit", "--out")
    assert "already holds a run" in refusal(capsys, *train, tiny_run)
    assert "is not empty" in refusal(capsys, *train, tmp_path)
    assert "is a file" in refusal(capsys, *train, tmp_path / "notes.txt")
    assert "Cannot write" in refusal(capsys, *train, tmp_path / "notes.txt" / "run")
    assert ".html" in refusal(capsys, "report", tiny_run, "--out", tiny_run / "metrics.csv")
    assert fingerprint(tiny_run) | fingerprint(tmp_path) == before


@pytest.mark.parametrize("command", ["resume", "evaluate", "report"])
def test_a_folder_that_is_no_run(tmp_path, capsys, command):
    assert "is not a run" in refusal(capsys, command, tmp_path)
    assert "does not exist" in refusal(capsys, command, tmp_path / "missing")
    assert not list(tmp_path.iterdir())


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1000])


def empty(path):
    path.write_bytes(b"")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1000] ^= 1
    path.write_bytes(content)


def make_newer(path):
    with safe_open(path, "numpy") as file:
        header = file.metadata()
    save_file(load_file(path), path, header | {"format_version": "99"})


@pytest.mark.parametrize(
    ("harm", "expected"),
    [
        (truncate, "truncated"),
        (empty, "truncated"),
        (flip_a_bit, "checksum"),
        (make_newer, "Upgrade"),
    ],
)
def test_a_harmed_checkpoint_is_refused_and_left_alone(tmp_path, tiny_run, capsys, harm, expected):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    harm(latest_checkpoint(run))
    harm(run / "agents" / "last.safetensors")
    before = fingerprint(run)
    message = refusal(capsys, "resume", run, "--frames", "1e6")
    assert expected in message and latest_checkpoint(run).name in message
    assert expected in refusal(capsys, "evaluate", run)
    assert fingerprint(run) == before


def test_the_remedy_for_a_damaged_checkpoint_works(tmp_path, tiny_run):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    latest_checkpoint(run).unlink()
    assert_same_run(beliefrl.resume(run, progress=False), tiny_run)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda record: record | {"format_version": 3, "more": 1}, "format version 3"),
        (lambda record: record | {"settings": 3}, "damaged"),
        (lambda record: [record], "damaged"),
        (
            lambda record: record | {"settings": record["settings"] | {"policy.layers": [9]}},
            "not fit",
        ),
        (lambda record: record | {"env_settings": {"env.size": 6}}, "not the one"),
    ],
)
def test_a_harmed_record_is_refused(tmp_path, tiny_run, capsys, edit, expected):
    file = shutil.copytree(tiny_run, tmp_path / "run") / "run.json"
    file.write_text(json.dumps(edit(json.loads(file.read_text()))))
    assert expected in refusal(capsys, "resume", file.parent)
