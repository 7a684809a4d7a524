"""Sample Factory's PPO with a GRU, in one process."""

import tempfile
from typing import Any

import numpy as np
import torch
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.algo.utils.action_distributions import argmax_actions
from sample_factory.algo.utils.rl_utils import prepare_and_normalize_obs
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner

from benchmarks.peers import FRAMES_BETWEEN_EVALUATIONS, arguments, report
from benchmarks.peers.trials import Trial, evaluate


class Evaluations(AlgoObserver):
    done = 0

    def on_training_step(self, runner: Any, training_iteration_since_resume: int) -> None:
        learner, config = runner.learners[0].learner, runner.cfg
        model = learner.actor_critic

        @torch.no_grad()
        def act(shown: np.ndarray, memory: Any) -> tuple[np.ndarray, Any]:
            memory = torch.zeros(len(shown), config.rnn_size) if memory is None else memory
            inputs = prepare_and_normalize_obs(model, {"obs": torch.from_numpy(shown)})
            memory = model(inputs, memory)["new_rnn_states"]
            return argmax_actions(model.action_distribution()).numpy(), memory

        if learner.env_steps // FRAMES_BETWEEN_EVALUATIONS > self.done:
            self.done += 1
            model.eval()
            report(learner.env_steps, config.train_for_env_steps, evaluate(config.env, act))
            model.train()


def make(name: str, config: Any, place: Any, render_mode: Any = None) -> Trial:
    return Trial(name, 1000 * config.seed + (place.env_id if place else 0))


def main(folder: str) -> None:
    name, seed, settings = arguments()
    length = Trial(name, 0).length
    flags = {
        "env": name,
        "seed": seed,
        "train_dir": folder,
        "device": "cpu",
        "serial_mode": True,
        "async_rl": False,
        "batched_sampling": True,
        "num_workers": 1,
        "worker_num_splits": 1,
        "num_envs_per_worker": settings.trials,
        "rollout": length,
        "recurrence": length,
        "decorrelate_envs_on_one_worker": False,
        "batch_size": length * settings.trials // settings.minibatches,
        "num_batches_per_epoch": settings.minibatches,
        "num_epochs": settings.epochs,
        "train_for_env_steps": settings.frames,
        "learning_rate": settings.learning_rate,
        "gamma": settings.gamma,
        "gae_lambda": settings.gae_lambda,
        "ppo_clip_ratio": 0.2,
        "exploration_loss_coeff": settings.entropy,
        "adaptive_stddev": False,
        "rnn_size": settings.hidden_size,
        "encoder_mlp_layers": settings.hidden_size,
        "decoder_mlp_layers": settings.hidden_size,
    }
    given = [f"--{flag}={value}" for flag, value in flags.items()]
    register_env(name, make)
    _, runner = make_runner(parse_full_cfg(parse_sf_args(given)[0], given))
    runner.register_observer(Evaluations())
    runner.init()
    runner.run()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
