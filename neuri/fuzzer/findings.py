"""The findings in a report folder."""

import dataclasses
import platform
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from neuri import __version__
from neuri.backends.base import BackendSpec
from neuri.backends.jobs import Job
from neuri.backends.registry import create
from neuri.errors import UsageError
from neuri.files import read_json, write_json
from neuri.formats.folder import Written, save_test
from neuri.fuzzer.events import Failure, kinds
from neuri.fuzzer.signature import finding_id, signature
from neuri.oracles.reference import evaluate

FORMAT = 1
FINDING = "finding.json"
_MORE_EXAMPLES = 2


def read_finding(path: Path) -> dict[str, Any]:
    finding = read_json(path, FORMAT)
    for key, kind in (("id", str), ("symptom", str), ("summary", str), ("hits", int)):
        if not isinstance(finding.get(key), kind):
            raise UsageError(f"{path} is damaged: it has no valid {key}")
    return finding


def stored_backend(folder: Path) -> BackendSpec | None:
    """The back end on which the finding in this folder was seen, if there is one."""
    path = folder / FINDING
    if not path.is_file():
        return None
    try:
        return BackendSpec(**read_finding(path)["backend_config"])
    except (KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged: it has no valid backend_config") from error


class Findings:
    """`version` gives a back end's. `picture` is the format to draw in."""

    def __init__(
        self, root: Path, version: Callable[[BackendSpec], str], picture: str | None = None
    ) -> None:
        self.folder = root / "findings"
        self._version = version
        self._picture = picture
        self.all = {
            path.parent.name: read_finding(path)
            for path in sorted(self.folder.glob(f"[!.]*/{FINDING}"))
        }
        self._earlier = set(self.all)
        # Hits in this run, by ID.
        self.hit: Counter[str] = Counter()
        self._changed: set[str] = set()
        self.drawn_as_source = False

    def is_new(self, identifier: str) -> bool:
        return identifier not in self._earlier

    def add(self, failure: Failure) -> str:
        identifier = finding_id(failure)
        folder = self.folder / identifier
        if identifier not in self.all or not folder.is_dir():
            self.all[identifier] = self._save(folder, identifier, failure)
        else:
            finding = self.all[identifier]
            finding["hits"] += 1
            self._changed.add(identifier)
            example = folder / "examples" / str(finding["hits"])
            if finding["hits"] <= 1 + _MORE_EXAMPLES and not example.exists():
                self._save(example, identifier, failure)
        self.hit[identifier] += 1
        return identifier

    def _save(self, folder: Path, identifier: str, failure: Failure) -> dict[str, Any]:
        spec, name = failure.spec, create(failure.spec).name
        finding = {
            "format": FORMAT,
            "id": identifier,
            "backend": name,
            "backend_config": dataclasses.asdict(spec),
            "symptom": failure.outcome.verdict.value,
            "stage": failure.outcome.stage,
            "signature": signature(failure),
            "message": failure.outcome.message,
            "summary": create(spec).gist(failure.outcome.message),
            "hits": 1,
            "seed": failure.seed,
            "versions": {
                name: self._version(spec),
                "neuri": __version__,
                "onnx": onnx.__version__,
                "numpy": np.__version__,
                "python": platform.python_version(),
            },
            "ops": kinds(failure.case),
        }
        # The folder appears whole or not at all.
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
            draft = Path(scratch) / "draft"
            model = Written(spec.format, Job.of(failure.case, create(spec)).model)
            written = save_test(draft, failure.case, evaluate(failure.case), self._picture, model)
            write_json(draft / FINDING, finding)
            if folder.exists():
                shutil.copytree(draft, folder, dirs_exist_ok=True)
            else:
                draft.rename(folder)
        self.drawn_as_source |= "graph.dot" in written
        return finding

    def flush(self) -> None:
        for identifier in sorted(self._changed):
            if (self.folder / identifier).is_dir():
                write_json(self.folder / identifier / FINDING, self.all[identifier])
        self._changed.clear()
