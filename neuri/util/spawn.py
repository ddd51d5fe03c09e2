"""Starting a module of this package in a new interpreter, with a connection to it."""

import os
import subprocess
import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe
from typing import IO

_START = "import sys; sys.path[:] = sys.argv[2:]; from {} import main; main(int(sys.argv[1]))"


def spawn(
    module: str, output: IO[bytes], environment: Mapping[str, str], new_session: bool = False
) -> tuple[Connection, subprocess.Popen[bytes]]:
    """Start `module.main(fd)` with our `sys.path`. `fd` is the connection's other end."""
    ours, theirs = Pipe()
    arguments = str(theirs.fileno()), *map(os.path.abspath, sys.path)
    with theirs:
        return ours, subprocess.Popen(
            [sys.executable, "-c", _START.format(module), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            env=environment,
            start_new_session=new_session,
        )
