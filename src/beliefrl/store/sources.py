"""`sources.json`: the user's code that a run was trained with, so that an edit is noticed."""

import dataclasses
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from beliefrl.projects import Project
from beliefrl.ray_code_upload import source_files
from beliefrl.store.files import DamagedFile, read_versioned, write_versioned
from beliefrl.store.record_checks import check_fields
from beliefrl.store.user_code import WHOLE, hash_file, modules_behind, script_facts

ENVIRONMENT, TEACHER, REWARD, LABELS = "environment", "teacher", "reward", "labels"
METHOD = "method"
LABEL_FILE = "label file; the run keeps its own copy of the expressions"
_SCRIPT = "The calling script"
# Past these limits, an edit is reported without the names that it touched.
_PARSED_FILES, _NAMES_SHOWN = 40, 6


@dataclass(frozen=True)
class SourceFile:
    role: str
    """What it defines: the environment, the method, the teacher, the reward or the labels."""
    name: str
    """The same wherever the project is."""
    path: str | None
    """None for the calling script or notebook, which is known only by its functions."""
    hashes: dict[str, str]

    def reread(self) -> "SourceFile":
        """As it is on disk now; unchanged if it is not there."""
        if self.path is None or not Path(self.path).is_file():
            return self
        return dataclasses.replace(self, hashes=hash_file(Path(self.path), len(self.hashes) > 1))

    def edit_since(self, before: "SourceFile") -> str | None:
        """What changed. New names, comments and layout change nothing."""
        if self.path is None:
            same = all(self.hashes.get(x, digest) == digest for x, digest in before.hashes.items())
            return None if same else "its functions"
        if self.hashes[WHOLE] == before.hashes.get(WHOLE):
            return None
        if min(len(self.hashes), len(before.hashes)) == 1:
            return "its content"
        names = [x for x, old in before.hashes.items() if x != WHOLE and self.hashes.get(x) != old]
        return ", ".join(names[:_NAMES_SHOWN]) + " and more" * (len(names) > _NAMES_SHOWN) or None


@dataclass(frozen=True, kw_only=True)
class Sources:
    """A run that 0.1.0 stored has none, which reads as all of these empty."""

    files: list[SourceFile] = field(default_factory=list)
    env_defaults: dict[str, Any] | None = None
    """The family's own `env.*` settings, before flags and presets."""
    signature: list[float] = field(default_factory=list)
    """As `Collector.signature`."""
    caveats: list[str] = field(default_factory=list)
    """What the agent's users should know about its training."""

    def with_code(self, role: str, *given: Any) -> "Sources":
        """A copy in which the files behind `given` replace those of that role."""
        others = [file for file in self.files if file.role != role]
        return dataclasses.replace(self, files=[*others, *files_behind(role, *given)])

    def reread(self) -> "Sources":
        return dataclasses.replace(self, files=[file.reread() for file in self.files])

    def as_now(self, method: Any) -> "Sources":
        """Reread, with an outside method's files from where it is given now."""
        is_outside = method is not None and any(file.role == METHOD for file in self.files)
        return self.reread().with_code(METHOD, method) if is_outside else self.reread()

    def edits_since(self, before: "Sources") -> list[str]:
        roles: dict[tuple[str, str], list[str]] = {}
        old = {(file.role, file.name): file for file in before.files}
        for file in self.files:
            if (was := old.get((file.role, file.name))) and (edit := file.edit_since(was)):
                roles.setdefault((file.name, edit), []).append(file.role)
        return [
            f"{name} ({', '.join(each)}) has changed since training, in {edit}."
            for (name, edit), each in roles.items()
        ]

    def write(self, path: Path) -> None:
        write_versioned(path, dataclasses.asdict(self))

    @staticmethod
    def read(path: Path) -> "Sources":
        content = read_versioned(path) if path.exists() else {"files": []}
        try:
            sources = Sources(files=[SourceFile(**x) for x in content.pop("files")], **content)
            for part in (sources, *sources.files):
                check_fields(part)
        except (KeyError, TypeError) as error:
            raise DamagedFile(f"{path} is damaged ({error}). Restore it, or remove it.") from error
        return sources


def files_behind(role: str, *given: Any) -> Iterator[SourceFile]:
    """`given` are references that have been imported, paths of files, or objects."""
    paths: list[Path] = []
    for each in filter(lambda x: x is not None, given):
        if isinstance(each, str | os.PathLike) and os.path.isfile(each):  # noqa: PTH113
            paths.append(Path(each).resolve())
            continue
        # An object that cannot be pickled does not show where its code is.
        with suppress(Exception):
            for module in modules_behind(each):
                paths += source_files(module)
                # Such as those from other folders, which the file puts on the path itself.
                folder = Path(str(module.__file__)).parent
                paths += [x for x in Project.of(folder).files if not x.is_relative_to(folder)]
            for digest in script_facts([each]).values():
                version = ".".join(platform.python_version_tuple()[:2])
                yield SourceFile(role, _SCRIPT, None, {f"Python {version}": digest})
    paths = list(dict.fromkeys(paths))
    for index, path in enumerate(paths):
        unique = sum(other.name == path.name for other in paths) == 1
        name = path.name if unique else os.path.relpath(path, os.path.commonpath(paths))
        yield SourceFile(role, name, str(path), hash_file(path, index < _PARSED_FILES))
