"""What a back end is.

Public: a plug-in subclasses `Backend` and names the class `BACKEND`. A compiler's own environment
imports this file, so it needs nothing beyond the standard library.
"""

import os
import tempfile
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, ClassVar, NamedTuple, TypeAlias

__all__ = ["Backend", "Compiled", "Kernel", "Script"]

# NumPy arrays: inputs by name -> outputs in the model's order.
Compiled: TypeAlias = Callable[[dict[str, Any]], list[Any]]
SCRATCH_VARIABLE = "NEURI_SCRATCH"


def scratch_folder() -> str:
    """For a compiler's caches. Each sandbox has one, which is deleted with it."""
    return os.environ.get(SCRATCH_VARIABLE) or os.path.join(tempfile.gettempdir(), "neuri")


def stack_of(error: BaseException) -> tuple[str, ...]:
    """`file:function` for each frame outside this package, the innermost last."""
    ours = os.path.dirname(os.path.dirname(__file__)) + os.sep
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return tuple(
        f"{os.path.basename(code.co_filename)}:{getattr(code, 'co_qualname', code.co_name)}"
        for code in codes
        if not code.co_filename.startswith(ours)
    )


class Script(NamedTuple):
    """A back end's part of a reproducer."""

    # Lines for the top of the file, which already imports `os`.
    imports: str
    # The body of a function that returns the list of results. It sees `inputs`, and for ONNX the
    # ModelProto `model`; otherwise the model's source, `weights`, and `example` to trace with.
    run: str


class Kernel(NamedTuple):
    """One step of one run of a model."""

    name: str
    operator: str
    # In seconds, from any fixed moment.
    start: float
    seconds: float
    # Of its first result.
    shape: tuple[int, ...]


@dataclass(frozen=True)
class BackendSpec:
    """A back end as the user names it."""

    type: str
    optmax: bool = True
    target: str = "cpu"
    options: Mapping[str, Any] = field(default_factory=dict)
    # The model type that it is given.
    format: str = "onnx"
    gradients: bool = False
    # The interpreter of the environment that holds the compiler, if that is another one.
    python: str | None = None
    # A model is traced with other inputs than it is then run on. An ONNX model is run twice.
    other_example: bool = False


class Backend(ABC):
    """Creating one imports no compiler. `load` and `compile` run in a worker that may die."""

    name: ClassVar[str]
    formats: ClassVar[tuple[str, ...]] = ("onnx",)
    targets: ClassVar[tuple[str, ...]] = ("cpu",)
    # From the least optimisation to the most.
    levels: ClassVar[tuple[str, ...]] = ("default",)
    # What a fault is blamed on if it first shows at this level, and no pass's removal cures it.
    culprits: ClassVar[Mapping[str, str]] = {}
    # The option that takes the names of passes to switch off, if there is one.
    pass_switch: ClassVar[str] = ""
    # Each option with its default, which also gives its type. A tuple is a list of strings.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # The options that name a file or folder, and those that a finding does not keep.
    paths: ClassVar[tuple[str, ...]] = ()
    unstored: ClassVar[tuple[str, ...]] = ()
    # The options that `vary` draws, and what a fault that needs one is blamed on, if anything.
    varied: ClassVar[Mapping[str, str]] = {}
    # The command that installs the compiler.
    install: ClassVar[str] = ""
    # What to do if a model fails with these words in its message.
    remedies: ClassVar[Mapping[str, str]] = {}
    # Seconds after which a test counts as hung.
    timeout: ClassVar[float] = 60.0
    # A slow compiler gives more for each compile: larger graphs, run on several sets of inputs.
    nodes: ClassVar[int] = 10
    input_sets: ClassVar[int] = 1
    # Dtypes that it can neither take nor return.
    lacks: ClassVar[tuple[str, ...]] = ("bfloat16",)
    # Dtypes for which it has so few kernels that they are drawn only when the user names them.
    rare: ClassVar[tuple[str, ...]] = ()
    # Operators that its users cannot write, by ONNX type.
    lacks_ops: ClassVar[tuple[str, ...]] = ()
    # Whether it compiles an ONNX model with open dimensions once, for all their sizes.
    takes_dynamic: ClassVar[bool] = False
    # A model may write to its inputs, and a run returns them after the outputs.
    writes_inputs: ClassVar[bool] = False
    # On request a run returns gradients, last.
    has_gradients: ClassVar[bool] = False
    one_level_per_process: ClassVar[bool] = False

    def __init__(self, spec: BackendSpec) -> None:
        self.spec = spec
        self.options: dict[str, Any] = {**self.defaults, **spec.options}
        self.level: str = self.options.pop("level", self.levels[-1 if spec.optmax else 0])

    @property
    def is_slow(self) -> bool:
        """Whether a compile is worth sparing. An exporter makes any back end slow."""
        return self.input_sets > 1 or self.spec.format != self.formats[0]

    @property
    def runs(self) -> bool:
        """False if its code is for another machine, so that a test ends with the compile."""
        return True

    @property
    def runs_twice(self) -> bool:
        return self.spec.other_example and self.spec.format == "onnx"

    def describe(self, version: str = "") -> str:
        spec, notes = self.spec, [f"optimisation: {self.level}"] * (len(self.levels) > 1)
        notes += [f"from {spec.format}"] * (spec.format != self.formats[0])
        notes += [spec.target] * (spec.target != "cpu") + ["gradients"] * spec.gradients
        notes += ["compile only"] * (not self.runs)
        bracket = f"({', '.join(notes)})" if notes else ""
        return " ".join(filter(None, (self.name, version, bracket)))

    @abstractmethod
    def load(self) -> str:
        """Import the compiler, without running it, and return its version."""

    @abstractmethod
    def compile(self, model: Any, level: str, enter: Callable[[str], None]) -> Compiled:
        """Compile serialised ONNX or a Source. `enter(stage)` names each stage, if several."""

    def check_options(self) -> None:
        """Raise an error for a value that the compiler would ignore. It runs in a worker."""
        return

    def profile(self, model: Any, inputs: dict[str, Any], runs: int) -> list[list[Kernel]]:
        """The kernels of each of so many runs, if they can be seen."""
        return []

    def has_operator(self, file_format: str, name: str) -> bool | None:
        """Whether it takes an operator of a framework's file. None if it cannot tell."""
        return None

    def unsupported(self, stage: str, error: Exception) -> bool:
        """Whether the error is the compiler saying that it lacks a feature."""
        return isinstance(error, NotImplementedError)

    def passes(self, level: str) -> list[str]:
        """The passes that can be switched off at this level, in the order in which they run."""
        return []

    def vary(self, random: Random) -> dict[str, Any]:
        """Options for one test of a campaign. Those that the user has set are not changed."""
        return {}

    def fired(self, model: Any) -> list[str]:
        """The passes that change the model, if that can be seen."""
        return []

    def script(self, operators: Collection[str]) -> Script | None:
        """What `compile` does, to a model of these types, as source for the compiler alone."""
        return None

    def unneeded(self) -> tuple[str, ...]:
        """Packages that the compiler imports if it can, and is quicker without."""
        return ()

    def origin(self, stack: Sequence[str]) -> str:
        """The frame by which errors with one message are told apart."""
        return stack[-1] if stack else ""

    def native(self, model: Any) -> dict[str, bytes]:
        """The model as its framework saves it, by file name."""
        return {}

    def native_weights(self, path: str) -> dict[str, Any] | None:
        """The weights in such a file, if they can be read without running code."""
        return None

    def gist(self, message: str) -> str:
        """The one line of an error that says what is wrong, for tables and for grouping."""
        return message.strip().partition("\n")[0]
