"""PufferLib's PPO with its LSTM, on trials that are stepped in its own process."""

import configparser
import tempfile
from ast import literal_eval
from contextlib import suppress
from importlib import resources
from typing import Any

import numpy as np
import pufferlib
import torch
from pufferlib import models, pufferl

from benchmarks.peers import FRAMES_BETWEEN_EVALUATIONS, arguments, report
from benchmarks.peers.trials import Trial, evaluate


class Trials(pufferlib.PufferEnv):
    """Its native interface, which is its fastest."""

    def __init__(self, name: str, seed: int, count: int) -> None:
        self.trials = [Trial(name, 1000 * seed + x) for x in range(count)]
        self.single_observation_space = self.trials[0].observation_space
        self.single_action_space, self.num_agents = self.trials[0].action_space, count
        self.agents_per_batch = count
        super().__init__()

    def reset(self, seed: int | None = None) -> tuple[np.ndarray, list]:
        self.observations[:] = [trial.reset()[0] for trial in self.trials]
        self.rewards[:] = self.terminals[:] = 0
        return self.observations, []

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        # It stores a reward with the step after it, so a trial takes one step more.
        if self.terminals[0]:
            self.reset()
        else:
            stepped = zip(*map(Trial.step, self.trials, actions), strict=True)
            self.observations[:], self.rewards[:], self.terminals[:], *_ = stepped
        return self.observations, self.rewards, self.terminals, self.truncations, []

    def close(self) -> None:
        pass


class Quiet(pufferl.PuffeRL):
    def print_dashboard(self, *given: Any, **options: Any) -> None:
        pass


def its_defaults() -> dict[str, Any]:
    file = configparser.ConfigParser()
    file.read_string((resources.files("pufferlib") / "config" / "default.ini").read_text())
    defaults: dict[str, Any] = dict(file["train"])
    for name, text in defaults.items():
        with suppress(ValueError, SyntaxError):
            defaults[name] = literal_eval(text)
    return defaults


def main(folder: str) -> None:
    name, seed, settings = arguments()
    torch.manual_seed(seed)
    envs, size = Trials(name, seed, settings.trials), settings.hidden_size
    policy = models.LSTMWrapper(envs, models.Default(envs, size), size, size)
    horizon = envs.trials[0].length + 1
    config = its_defaults() | vars(settings)
    config |= {"device": "cpu", "use_rnn": True, "env": name, "data_dir": folder}
    config |= {"bptt_horizon": horizon, "total_timesteps": settings.frames}
    config["minibatch_size"] = horizon * settings.trials // settings.minibatches

    @torch.no_grad()
    def act(shown: np.ndarray, memory: Any) -> tuple[np.ndarray, Any]:
        memory = memory or {"lstm_h": None, "lstm_c": None}
        choice, _ = policy.forward_eval(torch.from_numpy(shown), memory)
        return (choice.mean if policy.is_continuous else choice.argmax(-1)).numpy(), memory

    trainer, evaluations = Quiet(config, envs, policy), 0
    while trainer.epoch < trainer.total_epochs:
        trainer.evaluate()
        trainer.train()
        if trainer.global_step // FRAMES_BETWEEN_EVALUATIONS > evaluations:
            evaluations += 1
            report(trainer.global_step, settings.frames, evaluate(name, act))
    trainer.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
