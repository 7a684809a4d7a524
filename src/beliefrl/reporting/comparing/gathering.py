"""The results behind several studies, or behind many runs that were trained one by one."""

from collections.abc import Sequence
from pathlib import Path

from beliefrl.errors import UsageError
from beliefrl.store.files import load_facts
from beliefrl.store.folder import LATEST, Folder
from beliefrl.store.outcomes import RESULTS, Outcome, Results, protocol_of, result_settings
from beliefrl.store.record import Record


def is_study(path: Path) -> bool:
    """A study's folder, or its results alone."""
    return (path / "study.json").is_file() or (path.suffix == ".json" and path.is_file())


def gather(paths: Sequence[Path]) -> Results:
    studies = [path for path in paths if is_study(path)]
    if not studies:
        return Results(outcomes=_of_runs([Folder(path) for path in paths]))
    if len(studies) < len(paths):
        raise UsageError("Studies and single runs are evaluated differently. Report on them apart.")
    whole = Results(outcomes=[])
    for path in studies:
        file = path / RESULTS if path.is_dir() else path
        if not file.exists():
            raise UsageError(f"{path} has no results yet. Finish it with `beliefrl study`.")
        part = Results.read(file)
        whole.outcomes.extend(part.outcomes)
        whole.tuning.extend(part.tuning)
        whole.failures.update(
            {f"{path.name}/" * (len(paths) > 1) + k: x for k, x in part.failures.items()}
        )
        for env, scale in part.scales.items():
            if whole.scales.setdefault(env, scale) != scale:
                raise UsageError(f"These studies give {env} different references. Make them agree.")
    return whole


def _of_runs(folders: list[Folder]) -> list[Outcome]:
    """Each by its latest evaluation. A method's runs are named by the settings that differ."""
    records = [folder.read_record() for folder in folders]
    values: dict[tuple[str, str], dict[str, set[str]]] = {}
    for record in records:
        seen = values.setdefault((record.env_label, _method(record)), {})
        for name, value in result_settings(record).items():
            seen.setdefault(name, set()).add(str(value))
    outcomes = []
    for folder, record in zip(folders, records, strict=True):
        evaluation = folder.read_agent(LATEST, load_facts)["evaluation"]
        if evaluation is None:
            raise UsageError(f"{folder.path} has no measured return to compare. Leave it out.")
        varied = [
            name for name, x in values[record.env_label, _method(record)].items() if len(x) > 1
        ]
        outcomes.append(
            Outcome.of(
                folder,
                record,
                evaluation,
                env=record.env_label,
                method=" ".join(
                    [_method(record), *(f"{x}={result_settings(record).get(x)}" for x in varied)]
                ),
                protocol=protocol_of(record, record.settings["run.evaluation_split"], "own"),
                teacher=(
                    record.distillation
                    and Path(record.distillation["teacher"] or "a function").name
                )
                or None,
            )
        )
    return outcomes


def _method(record: Record) -> str:
    return Path(record.method).name + f" {record.preset}" * (record.preset != "default")
