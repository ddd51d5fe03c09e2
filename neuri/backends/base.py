"""What a back end is.

Public: a plug-in subclasses `Backend` and names the class `BACKEND`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

from neuri.abstract.tensor import Array, Arrays

__all__ = ["Backend", "Compiled"]

# Inputs by name -> outputs in the model's order.
Compiled: TypeAlias = Callable[[Arrays], list[Array]]


@dataclass(frozen=True)
class BackendSpec:
    """A back end as the user names it."""

    type: str
    optmax: bool = True
    target: str = "cpu"
    options: Mapping[str, Any] = field(default_factory=dict)


class Backend(ABC):
    """Creating one imports no compiler. `load` and `compile` run in a worker that may die."""

    name: ClassVar[str]
    formats: ClassVar[tuple[str, ...]] = ("onnx",)
    targets: ClassVar[tuple[str, ...]] = ("cpu",)
    # From the least optimisation to the most.
    levels: ClassVar[tuple[str, ...]] = ("default",)
    # Each option with its default, which also gives its type. A tuple is a list of strings.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # The command that installs the compiler.
    install: ClassVar[str] = ""
    # Seconds after which a test counts as hung.
    timeout: ClassVar[float] = 60.0

    def __init__(self, spec: BackendSpec) -> None:
        self.spec = spec
        self.options: dict[str, Any] = {**self.defaults, **spec.options}
        self.level: str = self.options.pop("level", self.levels[-1 if spec.optmax else 0])

    def describe(self, version: str = "") -> str:
        level = f"(optimisation: {self.level})" if len(self.levels) > 1 else ""
        return " ".join(filter(None, (self.name, version, level)))

    @abstractmethod
    def load(self) -> str:
        """Import the compiler, without running it, and return its version."""

    @abstractmethod
    def compile(self, model: bytes, level: str, enter: Callable[[str], None]) -> Compiled:
        """Compile a serialised model. `enter(stage)` names each stage, if there are several."""

    def unsupported(self, stage: str, error: Exception) -> bool:
        """Whether the error is the compiler saying that it lacks a feature."""
        return isinstance(error, NotImplementedError)

    def gist(self, message: str) -> str:
        """The one line of an error that says what is wrong, for tables and for grouping."""
        return message.strip().partition("\n")[0]
