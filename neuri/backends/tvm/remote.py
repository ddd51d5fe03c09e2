"""Running a compiled model on one of TVM's RPC servers."""

import contextlib
import re
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from neuri.backends.base import SetupError
from neuri.backends.tvm.results import as_array

ADDRESS = re.compile(r"([\w.-]+):(\d{1,5})")
# A server has one session at a time, so a run must end before the other workers give up waiting.
SESSION_SECONDS, _CONNECT_SECONDS = 20, 30
_CONNECTION_LOST = re.compile("SockChannel|Channel closes|RPCCode::kShutdown|RPCCode::kReturn")


class ProcessLost(Exception):
    """The server is still there, and its process for this run has died."""


# A reproducer takes this function's text as it is, with that of `as_array`.
def run_in_session(session: "Any", executable: "Any", arrays: "Any", types: "Any") -> "Any":
    import tempfile

    import tvm

    def fetched(y: "Any", declared: "Any") -> "Any":
        if type(y).__name__ == "RPCObjectRef":
            # A shape cannot be sent, so the server stores each dimension (code 1) in a tensor.
            sizes = tvm.runtime.tensor(np.zeros(declared.ndim, np.int64), session.cpu())
            stores = [word for at in range(declared.ndim) for word in (1, at)]
            session.get_function("vm.builtin.match_shape")(y, sizes, declared.ndim, *stores, "")
            return sizes.numpy()
        return as_array(y, declared)

    with tempfile.TemporaryDirectory() as folder:
        # The server links the objects with its own compiler.
        executable.export_library(f"{folder}/model.tar")
        session.upload(f"{folder}/model.tar")
    machine = tvm.relax.VirtualMachine(session.load_module("model.tar"), session.cpu())
    machine.set_input("main", *[tvm.runtime.tensor(x, session.cpu()) for x in arrays])
    machine.invoke_stateful("main")
    result = machine.get_outputs("main")
    return list(map(fetched, result if isinstance(result, tuple) else [result], types))


def _connect(address: str) -> Any:
    """Open a session. TVM's client would wait for ever for a server that has stopped serving."""
    from tvm import rpc

    host, _, port = address.rpartition(":")
    session = Future[Any]()

    def connect() -> None:
        try:
            session.set_result(rpc.connect(host, int(port), session_timeout=SESSION_SECONDS))
        except Exception as error:
            session.set_exception(error)

    threading.Thread(target=connect, daemon=True).start()
    try:
        return session.result(_CONNECT_SECONDS)
    except TimeoutError:
        problem = f"has not answered for {_CONNECT_SECONDS} s"
        advice = "TVM's Python server stops for good once a model has crashed, and tvm_rpc does not"
        raise SetupError(f"the RPC server at {address} {problem}; {advice}") from None
    except Exception as error:
        problem = str(error).strip().splitlines()[-1].rpartition("is false: ")[2]
        raise SetupError(f"there is no RPC server at {address}: {problem}") from error


def _close(session: Any) -> None:
    """End a session now, since the server would wait until its last object is collected."""
    with contextlib.suppress(Exception):
        session.get_function("CloseRPCConnection")()


def run_on_server(address: str, executable: Any, arrays: Sequence[Any], types: Any) -> list[Any]:
    """Run the model in a session of its own. Raises SetupError if the server is gone."""
    session = _connect(address)
    try:
        return list(run_in_session(session, executable, arrays, types))
    except Exception as error:
        failure = error
    finally:
        _close(session)
    # No failure counts against the model unless the server is still there.
    _close(_connect(address))
    if _CONNECTION_LOST.search(str(failure)):
        raise ProcessLost("the server's process died while it ran the model") from failure
    raise failure
