"""What the user and the back end ask of the generator of programs."""

from dataclasses import dataclass

from neuri.abstract.dtypes import DType
from neuri.abstract.graph import Graph
from neuri.abstract.samples import Trace


@dataclass(frozen=True, eq=False)
class ProgramSettings:
    # The share of tests that are programs. The others are graphs of catalogue operators.
    share: float
    # Names of PyTorch's functions or of `op_db`'s entries. None allows them all.
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    # Whether catalogue operators may be among the calls.
    mixes_catalogue: bool = True
    # Of inputs, and of results.
    dtypes: tuple[DType, ...] = tuple(DType)
    result_dtypes: tuple[DType, ...] = tuple(DType)
    ranks: tuple[int, ...] | None = None
    max_nodes: int = 40
    max_size: int = 65_536
    motifs: bool = True
    # Whether the back end takes several calls, Python numbers, shared storage and gradients.
    whole_programs: bool = True
    # Whether the back end uses Inductor's decompositions, which calls can be screened with.
    screens: bool = False
    writes_inputs: bool = True
    always_gradients: bool = False
    # A user's own function, and its trace once it has been made.
    user_function: Graph | None = None
    user_trace: Trace | None = None
    # The file of the harvested calls, once they have been harvested.
    database: str = ""

    @property
    def is_free(self) -> bool:
        """Whether views, writes and motifs may bring in operators that the user has not named."""
        return self.include is None
