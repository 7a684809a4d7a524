"""All that a report shows of one run, read from its folder alone."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from beliefrl.core.method import GivenMethod, Traits, traits_of
from beliefrl.core.policy import Policy
from beliefrl.core.trials import Trials
from beliefrl.evaluation.from_logs import LoggedEstimate
from beliefrl.evaluation.results import Evaluation
from beliefrl.evaluation.scoring import EXAMPLES
from beliefrl.store.agents import load_examples, load_policy, rebuild_learner
from beliefrl.store.estimates import load_assessment
from beliefrl.store.folder import Folder, PathLike, logged_estimate
from beliefrl.store.metrics import read_columns
from beliefrl.store.record import Record


@dataclass(frozen=True, kw_only=True)
class RunData:
    """A run as of its latest evaluation, or of its best if that is the agent that it loads."""

    name: str
    record: Record
    metrics: dict[str, Float[np.ndarray, " iteration"]]
    frames: int
    seconds: float
    spent: dict[str, float]
    """Seconds by what they went into."""
    evaluation: Evaluation | None
    """None where there was no simulator; the examples then come from the logs."""
    examples: Trials
    class_examples: Trials | None = None
    """Trials on training tasks, of as many classes as possible."""
    policy: Policy
    traits: Traits
    caveats: list[str]
    assessment: dict[str, Any] | None
    """What calibration measured."""
    estimate: LoggedEstimate | None = None

    def named_examples(self, most: int) -> tuple[Trials, list[str]]:
        """Trials on training classes, by class; without classes, the typical, worst and best."""
        if self.class_examples is None:
            return self.examples, [f"{name} trial" for name in EXAMPLES]
        classes = self.record.spec.classes_of("train")
        names = [classes[task] for task in self.class_examples.task_id]
        rows = np.argsort(names[:most], kind="stable")
        return jax.tree.map(lambda leaf: leaf[rows], self.class_examples), [names[x] for x in rows]

    @staticmethod
    def read(run: PathLike, method: GivenMethod | None) -> "RunData":
        folder = Folder(run)
        record = folder.read_record()
        _, learner = rebuild_learner(record, method if ":" in record.method else None)
        (policy, facts), (examples, evaluation) = folder.read_shown_agent(
            lambda file: (load_policy(file, learner), load_examples(file, record.spec))
        )
        return RunData(
            name=str(folder.path),
            record=record,
            metrics=read_columns(folder.metrics_file),
            frames=facts["frames"],
            seconds=facts["seconds"],
            spent=facts.get("spent", {}),
            evaluation=evaluation,
            **examples,
            policy=policy,
            traits=traits_of(learner),
            caveats=folder.read_sources().caveats,
            assessment=load_assessment(folder),
            estimate=logged_estimate(facts),
        )
