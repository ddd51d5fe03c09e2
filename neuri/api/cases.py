"""The values that the public functions take and return."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from neuri.abstract.tensor import Array
from neuri.api.generation import Model
from neuri.config.schema import Config
from neuri.formats.python.literals import assigned
from neuri.formats.registry import get_format
from neuri.formats.storage.case_dir import save_test
from neuri.ops import op_types
from neuri.oracles.verdict import Verdict


class Case:
    """A model, with inputs and the outputs that are expected of it."""

    def __init__(
        self,
        model: Model,
        source: Config | None = None,
        write: Callable[[Path], object] | None = None,
    ) -> None:
        """`source` says how it was read from a file, and `write` saves it as a finding."""
        self._model, self._source, self._write = model, source, write

    @property
    def ops(self) -> list[str]:
        """The operator of each node."""
        return list(op_types(self._model.case))

    @property
    def model(self) -> bytes:
        """The serialised ONNX model, or a framework's model as Python source."""
        model_type, model, *_ = self._model.written
        return next(iter(get_format(model_type).files.values()))(model)

    @property
    def inputs(self) -> dict[str, Array]:
        return {name: data.copy() for name, data in self._model.case.inputs.items()}

    @property
    def expected(self) -> dict[str, Array]:
        """The reference's outputs, in the model's order. A right answer may round otherwise."""
        case, values, _ = self._model
        return {name: values[name].stored() for name in case.graph.outputs if name in values}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that `load` and the commands read."""
        if self._write:
            self._write(Path(folder))
        else:
            case, values, written = self._model
            save_test(Path(folder), case, values, None, written)

    def __repr__(self) -> str:
        return f"<Case of {', '.join(self.ops)}>"

    def __str__(self) -> str:
        """The model and its inputs, as Python source."""
        case, _, (model_type, model, *_) = self._model
        script = get_format(model_type).script(model, case.graph)
        return script.statements + assigned("inputs", case.inputs)


@dataclass(frozen=True)
class Result:
    """How a compiler did on a case."""

    # pass, mismatch, error, crash, timeout, unsupported or invalid.
    verdict: str
    message: str = ""

    @property
    def is_bug(self) -> bool:
        return Verdict(self.verdict).is_bug


@dataclass(frozen=True)
class Finding:
    """One distinct failure of a campaign. Its folder's `finding.json` has the rest."""

    id: str
    title: str
    backend: str
    grade: str
    symptom: str
    ops: list[str]
    known: bool
    # None if the campaign had no baseline.
    regression: bool | None
    folder: Path
