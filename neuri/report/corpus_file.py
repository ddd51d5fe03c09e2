"""`corpus/BACKEND.json`: the graphs that a campaign keeps so as to mutate them."""

import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from neuri.abstract.graph import Case
from neuri.errors import UsageError
from neuri.formats.storage.graph_json import case_from_json, case_to_json
from neuri.util import limits
from neuri.util.atomic_write import write_json
from neuri.util.safe_read import read_json, safe_join, typed

FORMAT = 1
CORPUS = "corpus"


class Kept(NamedTuple):
    # The rare pass, or pair of passes, among all those that it fired.
    kept_for: tuple[str, ...]
    passes: tuple[str, ...]
    # A pickled Case, as workers get it. No file holds that.
    case: bytes


class _Entry(Struct):
    kept_for: Annotated[tuple[str, ...], Meta(min_length=1, max_length=2)]
    passes: tuple[str, ...]
    case: dict[str, Any]


class _CorpusFile(Struct):
    format: int
    graphs: list[_Entry]


def _path(root: Path, backend: str) -> Path:
    return safe_join(safe_join(root, CORPUS), f"{backend}.json")


def load_corpus(root: Path, backend: str) -> list[Kept]:
    """Raises UsageError for a file that is damaged, or of a later release."""
    if not (path := _path(root, backend)).exists():
        return []
    try:
        stored = typed(read_json(path, FORMAT, limits.MODEL_BYTES), _CorpusFile, path)
        cases = [case_from_json(entry.case, path) for entry in stored.graphs]
    except UsageError as error:
        raise UsageError(str(error), "move it away to start a new corpus") from error
    pairs = zip(stored.graphs, cases, strict=True)
    return [Kept(entry.kept_for, entry.passes, pickle.dumps(case)) for entry, case in pairs]


def save_corpus(root: Path, backend: str, graphs: Iterable[Kept]) -> None:
    def entry(kept: Kept) -> _Entry:
        case: Case = pickle.loads(kept.case)
        return _Entry(kept.kept_for, kept.passes, case_to_json(case))

    (path := _path(root, backend)).parent.mkdir(exist_ok=True)
    write_json(path, _CorpusFile(FORMAT, list(map(entry, graphs))))
