"""Reading a pickle of PyTorch's as plain data. Nothing that it names is imported or called."""

import io
import pickle
from collections import OrderedDict
from typing import Any

from neuri.formats.storage.pickle_limits import validate


class Stub:
    """Stands for any pickled object. `origin` names its class or function."""

    origin = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch.jit._pickle":
            # These only tag a list or a dict with its type.
            return lambda value, *_: value
        return type("Stub", (Stub,), {"origin": f"{module}.{name}"})

    def persistent_load(self, identity: Any) -> Any:
        return identity


def load_stubs(data: bytes) -> Any:
    validate(data)
    return _Unpickler(io.BytesIO(data)).load()
