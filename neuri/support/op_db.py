"""The cache of the samples in PyTorch's `op_db`, which are harvested on first use."""

import contextlib
import hashlib
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from neuri.abstract import expression, samples
from neuri.abstract.samples import Entry
from neuri.backends import torch_calls
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.errors import UsageError
from neuri.execution.executor import Executor, Stopped
from neuri.execution.external.client import resolve
from neuri.execution.sandbox.client import Sandbox
from neuri.execution.sandbox.shared_state import SharedState
from neuri.generators.programs import database
from neuri.support.cache import cache_folder
from neuri.util.atomic_write import write_atomic

# In seconds. On a busy machine the import takes about ten, and the slowest entry about one.
_IMPORT_TIMEOUT, _ENTRY_TIMEOUT = 120.0, 10.0
# A release of PyTorch may well crash on an entry or two. More suggests a fault of the machine.
_USUAL_LOSSES = 3
_log = logging.getLogger("neuri")


def _list_entries(state: SharedState, spec: BackendSpec) -> None:
    backend: Any = resolve(create(spec))
    try:
        state.emit(backend.op_db_names())
    except Exception as error:
        raise UsageError(
            f"PyTorch's op_db cannot be imported ({error}); it needs the package expecttest: "
            f"{spec.python or 'python'} -m pip install expecttest"
        ) from error


def _harvest_entries(state: SharedState, argument: tuple[BackendSpec, Sequence[str]]) -> None:
    """Emit for each name its entry, nothing, or the text of an error."""
    spec, names = argument
    backend: Any = resolve(create(spec))
    for name in names:
        state.begin("harvest")
        try:
            state.emit(backend.op_db_entry(name))
        except Exception as error:
            state.emit(repr(error))


def _do_nothing(state: SharedState, argument: None) -> None:
    pass


def _import_op_db(sandbox: Sandbox, spec: BackendSpec) -> list[str]:
    """Import `op_db` in a new child, and return the names to harvest."""
    result = sandbox.run(_list_entries, spec, fresh=True, timeout=_IMPORT_TIMEOUT)
    if result.death:
        reason = result.death.outcome.message.partition("\n")[0]
        raise UsageError(f"PyTorch's op_db, which needs expecttest, cannot be imported: {reason}")
    if not result.events:
        raise Stopped
    return list(result.events[0])


def _entries(sandbox: Sandbox, spec: BackendSpec) -> list[Entry]:
    """Harvest every entry, and skip those on which the child dies or hangs."""
    answers: list[Entry | str | None] = []
    try:
        names = _import_op_db(sandbox, spec)
        while rest := names[len(answers) :]:
            result = sandbox.run(_harvest_entries, (spec, rest), timeout=_ENTRY_TIMEOUT)
            answers += result.events
            if len(result.events) < len(rest):
                if not result.death:
                    raise Stopped
                answers.append(result.death.outcome.message)
                _import_op_db(sandbox, spec)
    finally:
        # The import changes PyTorch's global settings, so no test may run in that child.
        sandbox.run(_do_nothing, None, fresh=True, survives_soft_stop=True)
    lost = [name for name, answer in zip(names, answers, strict=True) if isinstance(answer, str)]
    if lost:
        level = logging.WARNING if len(lost) > _USUAL_LOSSES else logging.DEBUG
        _log.log(level, "these entries of op_db failed, and are left out: %s", ", ".join(lost))
    if not (entries := [answer for answer in answers if isinstance(answer, Entry)]):
        raise UsageError("no entry of PyTorch's op_db could be harvested")
    return entries


def _file_name(version: str) -> str:
    """Name the file by PyTorch's version, and by the source that decides what is in it."""
    modules = [Path(str(module.__file__)) for module in (expression, samples, database)]
    paths = [*sorted(Path(torch_calls.__file__).parent.glob("*.py")), *modules]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]
    return f"op_db-{re.sub(r'[^A-Za-z0-9.+]', '_', version)}-{digest}.msgpack"


def harvest(executor: Executor, eager_spec: BackendSpec) -> Path:
    """Return the file of this PyTorch's entries, for `load_database`. Make it if there is none.

    If the cache cannot be written, the file lasts only as long as the executor's sandbox.
    """
    name = _file_name(executor.version(eager_spec))
    path, temporary = cache_folder() / name, Path(executor.sandbox.scratch, name)
    for candidate in (path, temporary):
        if database.is_intact(candidate):
            return candidate
    with contextlib.ExitStack() as stack:
        # Without the lock, the worst is that two workers do the same work.
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(f"{path}.lock"))
        if database.is_intact(path):
            return path
        if os.path.exists(path):
            _log.warning("the cache %s is damaged, and is made again", path)
        data = database.database_bytes(_entries(executor.sandbox, eager_spec))
        try:
            write_atomic(path, data)
        except OSError as error:
            _log.warning("the samples of op_db cannot be cached, so each run is slower: %s", error)
            write_atomic(temporary, data)
            return temporary
    return path
