"""What the training loop needs from a method."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from beliefrl.core.policy import Imagination, Policy
from beliefrl.core.trials import Trials
from beliefrl.envs.images import ObservationPart
from beliefrl.envs.spec import Spec, Split
from beliefrl.settings.tree import described
from beliefrl.settings.values import Common, Count, Positive, Range, Rare

Metrics = dict[str, Float[Array, ""]]
Settings = Mapping[str, Any]
Presets = Mapping[str, Mapping[str, Settings]]
"""Changes to the defaults, by preset and then by built-in environment; `*` is every one."""
Update = Callable[[PyTree, Trials, PRNGKeyArray], tuple[PyTree, Metrics]]


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    frames: Common[Count] = 5_000_000
    """Environment steps to train for; offline, logged steps to draw."""
    stop: Literal["frames", "plateau"] = "frames"
    """`plateau` anneals and stops before run.frames if the return no longer rises. Giving the
    frames turns that off, unless this is given too."""
    plateau_rise: Rare[Positive] = 0.03
    """The return is flat if a quarter of the run so far adds less than this share of its gain."""
    trials_per_iteration: Common[Count] = 64
    """Trials collected for each update."""
    batch_steps: Rare[Count | None] = None
    """Where trials end far before their time limit, collect a multiple of those, with about this
    many steps in all. Giving the trials turns that off, unless this is given too."""
    overlap: bool = False
    """Collect the next batch during each update, with the policy from before it."""
    train_tasks: Count | None = None
    """Train on this many fixed tasks; none draws a new one for every trial."""
    test_tasks: Count | None = None
    """Evaluate on this many fixed, held-out tasks; none draws fresh ones."""
    evaluations: Count = 20
    """Evaluations over the run. The agent is kept at each."""
    evaluation_trials: Annotated[int, Range(2)] = 256
    """Trials in each evaluation."""
    evaluation_split: Rare[Split] = "test"
    """The tasks that those evaluations play."""
    keep_log: Rare[bool] = False
    """Keep every step of training in the run's folder."""
    checkpoint_seconds: Rare[Positive] = 60.0
    """Longest time between checkpoints; one is also written at each evaluation."""
    keep_checkpoints: Rare[Count] = 2
    """How many of the latest checkpoints to keep."""
    keep_agents: Count | None = None
    """Keep only this many of the best evaluated agents, and the latest; none keeps all."""
    default_agent: Literal["last", "best"] = "last"
    """The agent that is loaded, evaluated, certified and exported unless another is asked for."""
    workers: Common[Annotated[int, Range(0, 1024)] | None] = None
    """Processes for a Python environment; 0 uses this one, none chooses. Results are the same."""
    ray: str | None = None
    """Make the workers Ray actors: `local`, or a cluster's address."""
    wandb: str | None = None
    """A Weights & Biases project to copy the metrics to."""
    env_timeout: Annotated[float, Range(0.01, 1e6)] = 60.0
    """Seconds after which a Python environment that makes no progress counts as hung."""
    image_size: Count = 16
    """Images from a Python environment are averaged down to this many pixels a side."""


@dataclass(frozen=True, kw_only=True)
class MethodConfig:
    """A method's settings derive from this, with one field for each of its parts."""

    run: RunConfig = field(default_factory=RunConfig)


def frame_counts(config: MethodConfig) -> dict[str, Any]:
    """The settings that are marked as `Frames`. An outside method marks them by their names."""
    is_ours = type(config).__module__.startswith("beliefrl.")
    return {
        x.name: x.value
        for x in described(config)
        if x.name != "run.frames"
        and ("frames" in x.marks if is_ours else x.name.endswith("frames"))
    }


class Phase(NamedTuple):
    """A stretch of training with one pure update. It lasts until the run has `until_frames`."""

    name: str
    update: Update
    until_frames: float = math.inf
    trims: bool = False
    """Whether batches are cut short where all their trials end early. A learner that stores
    batches must then implement `KeepsTrials`."""
    widens: bool = False
    """Whether a trimmed batch may also have a multiple of `run.trials_per_iteration` trials."""


class Learner(Protocol):
    """How a method learns: its initial state, its policy, and a pure update for each phase.

    The state holds all that affects the next update. The loop saves it and never looks inside.
    """

    @property
    def phases(self) -> tuple[Phase, ...]: ...

    def init(self, rng: np.random.Generator) -> PyTree: ...

    def policy(self, state: PyTree) -> Policy: ...


class Traits(NamedTuple):
    """Facts about an agent, for reports and warnings. A learner may expose them as `traits`."""

    remembers: bool = False
    """Whether the agent infers its task from its history."""
    images: tuple[ObservationPart, ...] = ()
    """The images that it stacks. Its example trials are then stored as a few steps each."""
    carries: bool = False
    """Whether it learns from windows of a continuing job that begin with an earlier memory."""
    windows: int = 1
    """How many windows of a continuing job's logs it takes as one trial."""


def traits_of(learner: Learner) -> Traits:
    return getattr(learner, "traits", Traits())


class LearnsFromLogs(Learner, Protocol):
    def assess(self, state: PyTree, trials: Trials, key: PRNGKeyArray) -> Metrics:
        """Losses on trials that it does not learn from."""


@runtime_checkable
class JudgesTrials(Protocol):
    """A learner that adds metrics of its own to each evaluation."""

    def judge(self, state: PyTree, played: Trials, key: PRNGKeyArray) -> Metrics: ...


@runtime_checkable
class ReplaysLogs(Protocol):
    """A learner with a model that says what its policy would have done in a logged trial."""

    @property
    def replays_from(self) -> int | None:
        """The frame from which replays are meaningful; None if the logs cannot support them."""

    def replayed(self, state: PyTree, trials: Trials) -> tuple[Trials, Trials]:
        """(the logged steps, the policy's counterfactual steps under each of several models)"""


@runtime_checkable
class KeepsTrials(Protocol):
    """A learner with trials in its state, whose buffers must grow when trials get longer."""

    def lengthened(self, state: PyTree, steps: int) -> PyTree:
        """The state with room in its buffers for trials of so many steps."""


@runtime_checkable
class Anneals(Protocol):
    """A learner whose schedules can be moved, so that it can stop on a plateau."""

    def annealed(self, state: PyTree, progress: float) -> PyTree:
        """The state with its schedules moved to `progress`, which runs from 0 to 1."""


@runtime_checkable
class HeedsLimits(Protocol):
    """A learner that can weigh the costs in `Trials.info` against the reward."""

    def under_limits(self, state: PyTree, rng: np.random.Generator) -> PyTree:
        """The initial state, with a cost critic added."""


@runtime_checkable
class Imagines(Protocol):
    def imagination(self, state: PyTree) -> Imagination | None:
        """The source of imagined rewards for the next batch; None if all trials are real."""


@runtime_checkable
class Branches(Protocol):
    def players(self, state: PyTree) -> Sequence[tuple[Policy, int]]:
        """The policies that play the next batch of training, each with its number of trials."""


class Configurable(Protocol):
    @property
    def defaults(self) -> Callable[[Spec], MethodConfig]: ...

    @property
    def presets(self) -> Presets: ...

    @property
    def untuned(self) -> Callable[[Spec], Settings] | None: ...


@dataclass(frozen=True, kw_only=True)
class Method:
    """All that `train` needs of a method: its settings, and how to build its learner from them."""

    summary: str
    defaults: Callable[[Spec], MethodConfig]
    """The settings for a family that has no preset."""
    build: Callable[[Any, Spec], Learner]
    """Raises UsageError where the settings do not fit each other or the family."""
    presets: Presets = field(default_factory=dict)
    check_early: Callable[[Settings, int], None] | None = None
    """Refuses settings before any simulator starts, given the number of training classes."""
    from_logs: bool = False
    """Whether it learns from logs. It then has `mixing` settings and a `LearnsFromLogs`."""
    reads_masks: bool = False
    """Whether its policy obeys `spec.mask`. If not, observations come without a mask."""
    image_size: int = RunConfig.image_size
    """Its default for `run.image_size`, which is needed before the others can be derived."""
    untuned: Callable[[Spec], Settings] | None = None
    """Changes to the defaults where no preset names the family. Presets are tuned without them."""


GivenMethod = str | Method
"""A built-in name, `file.py:name`, or the method itself."""
