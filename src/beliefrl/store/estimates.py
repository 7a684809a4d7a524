"""An agent's estimator on disk, and what the report shows of that agent."""

import json
from typing import Any, NamedTuple, TypedDict

import numpy as np

from beliefrl.core.policy import Policy
from beliefrl.estimation.estimator import Estimator, Sizes
from beliefrl.store.agents import policy_hash
from beliefrl.store.files import (
    DamagedFile,
    check_version,
    checksum,
    load_arrays,
    read_versioned,
    save_tree,
    tree_of,
    write_versioned,
)
from beliefrl.store.folder import Folder
from beliefrl.store.record import Record
from beliefrl.store.record_checks import check_value

ESTIMATE_VERSION = ASSESSMENT_VERSION = 1


class _Remembered(TypedDict, total=False):
    baselines: list[str | None]
    labels: str
    false_alarms: float


class StoredEstimate(NamedTuple):
    estimator: Estimator | None
    facts: dict[str, Any]
    """What `read_estimates` needs. Without an estimator, only `why_none`."""


def save_estimate(folder: Folder, policy: Policy, estimate: StoredEstimate) -> None:
    """Under the policy's hash, since calibration holds only for that policy's actions."""
    facts = {"version": ESTIMATE_VERSION} | estimate.facts
    save_tree(folder.estimate_file(policy_hash(policy)), {"estimator": estimate.estimator}, facts)


def load_estimate(folder: Folder, record: Record, policy: Policy) -> StoredEstimate:
    if not (file := folder.estimate_file(policy_hash(policy))).exists():
        return StoredEstimate(None, {"why_none": _why_missing(folder, record)})
    try:
        arrays, facts = load_arrays(file)
    except DamagedFile as error:
        # The policy is whole, and must still be able to act.
        return StoredEstimate(None, {"why_none": f"{error} Run: beliefrl calibrate {folder.path}"})
    check_version(file, facts.pop("version", None), ESTIMATE_VERSION)
    if not arrays:
        return StoredEstimate(None, facts)
    like = Estimator.create(np.random.default_rng(0), record.spec, Sizes(*facts["sizes"]))
    return StoredEstimate(tree_of(arrays, {"estimator": like}, file)["estimator"], facts)


def save_assessment(folder: Folder, assessment: dict[str, Any]) -> None:
    content = assessment | {"crc32": checksum({}, json.dumps(assessment))}
    write_versioned(folder.assessment_file, content, ASSESSMENT_VERSION)


def load_assessment(folder: Folder) -> dict[str, Any] | None:
    if not (file := folder.assessment_file).exists():
        return None
    content = read_versioned(file, ASSESSMENT_VERSION)
    if content.pop("crc32", None) != checksum({}, json.dumps(content)):
        raise DamagedFile(f"{file} is damaged or edited. Run: beliefrl calibrate {folder.path}")
    return content


def remember(folder: Folder, **asked: Any) -> None:
    """The baselines, labels or rate of false alarms, for each later calibration of the run."""
    if asked:
        write_versioned(folder.calibration_file, remembered(folder) | asked)


def remembered(folder: Folder) -> dict[str, Any]:
    content = read_versioned(file) if (file := folder.calibration_file).exists() else {}
    try:
        check_value("an entry", content, _Remembered)
    except TypeError as error:
        raise DamagedFile(f"{file} is damaged ({error}). Restore it, or remove it.") from None
    return content


def _why_missing(folder: Folder, record: Record) -> str:
    command = f"beliefrl calibrate {folder.path}"
    if not record.has_simulator:
        return (
            "It learned from logs alone, and calibration needs its own actions on known tasks. "
            f"With a simulator, run: {command} --env ENV"
        )
    if any(folder.estimate_file("any").parent.glob("*.safetensors")):
        return (
            "The run has one for another of its agents, which acts otherwise. With the same "
            f"--checkpoint and --branch as for this one, run: {command}"
        )
    return f"It has not been calibrated. Its policy stays as it is if you run: {command}"
