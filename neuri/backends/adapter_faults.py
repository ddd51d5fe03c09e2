"""Telling a mistake in a back end's own code from a failure of its compiler.

A compiler's own environment imports this file, so it needs nothing beyond the standard library.
"""

import ast
import builtins
import dis
import inspect
import itertools
import linecache
import os
import re
import subprocess
import sys
from types import TracebackType
from typing import NamedTuple

from neuri.backends.base import Backend, SetupError

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# What Python itself raises for a mistake. A subclass belongs to some library.
_MISTAKES = (
    *(NameError, UnboundLocalError, AttributeError, ImportError, ModuleNotFoundError),
    *(KeyError, IndexError, TypeError, ValueError, ZeroDivisionError, FileNotFoundError),
)
PANIC = "PanicException"
_WRONG_CALL = re.compile(
    r"\(\) (missing|takes|got an unexpected keyword|got multiple values|got some positional)"
    r"|is an invalid keyword argument|argument after \*|object is not (callable|iterable)"
    r"|incompatible (function|constructor) arguments"
)


class Blame(NamedTuple):
    """What an exception from a back end means. With none of these, the compiler has an error."""

    is_unsupported: bool = False
    # What is wrong with the back end's own code, and where.
    own_fault: str = ""
    # What killed the compiler's own process.
    signal: int = 0
    is_setup: bool = False


def is_failure(error: BaseException) -> bool:
    """Whether it is a compiler's failure. A panic in Rust code is no Exception."""
    return isinstance(error, Exception) or type(error).__name__ == PANIC


def text_of(error: BaseException) -> str:
    """Return an error's message. That of a subprocess which was killed is what it printed."""
    if isinstance(error, subprocess.CalledProcessError) and error.returncode < 0 and error.stderr:
        text = os.fsdecode(error.stderr)
    else:
        text = str(error)
    # A byte that is not UTF-8 has become a surrogate, which no file can hold.
    return text.encode(errors="backslashreplace").decode()


def _class_files(backend: Backend) -> set[str]:
    """Return the files of the back end's classes. The rest of a package may be the compiler."""
    members = [member for kind in type(backend).__mro__ for member in vars(kind).values()]
    files = {member.__code__.co_filename for member in members if inspect.isfunction(member)}
    return {file for file in files if not file.startswith("<")}


def _definition(backend: Backend, method: str) -> tuple[str, int]:
    code = getattr(inspect.unwrap(getattr(backend, method)), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else (backend.spec.type, 1)


def _file(entry: TracebackType) -> str:
    return entry.tb_frame.f_code.co_filename


def _entries(error: Exception) -> list[TracebackType]:
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _only_looks_up(entry: TracebackType) -> bool:
    """Whether the frame only says that a name is missing, as in `np.flaot` or `os.environ["X"]`."""
    frame = entry.tb_frame
    is_standard = frame.f_globals.get("__name__") in sys.stdlib_module_names
    name = frame.f_code.co_name
    return name == "__getattr__" or (name == "__getitem__" and is_standard)


def _calls_builtin(entry: TracebackType) -> bool:
    """Whether the failed call is of one such as `int`, or of a method of a plain variable."""
    frame = entry.tb_frame
    if not hasattr(frame.f_code, "co_positions"):
        # Python 3.10 does not say which of a line's calls it was.
        return False
    position = next(itertools.islice(frame.f_code.co_positions(), entry.tb_lasti // 2, None))
    try:
        tree = ast.parse("".join(linecache.getlines(_file(entry))))
    except SyntaxError:
        return False
    names = {**vars(builtins), **frame.f_globals, **frame.f_locals}
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if (call.end_lineno, call.end_col_offset) != position[1::2]:
            continue
        if isinstance(call.func, ast.Name):
            # Others, such as `list`, may be running the compiler through an iterator.
            return any(names.get(call.func.id) is f for f in (int, float, len, open, getattr))
        if isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Name):
            return type(names.get(call.func.value.id)) in (dict, list, tuple, set, str, bytes)
    return False


def _is_mistake(error: Exception, entry: TracebackType) -> bool:
    """Whether the frame's own code caused the error, which has no frame further in."""
    begun = dis.get_instructions(entry.tb_frame.f_code)
    instruction = [each.opname for each in begun if each.offset <= entry.tb_lasti][-1]
    if instruction == "RAISE_VARARGS":
        return False
    if "CALL" not in instruction:
        return True
    # A compiler's native function has no frame either.
    is_wrong_call = isinstance(error, TypeError) and _WRONG_CALL.search(str(error))
    return bool(is_wrong_call) or _calls_builtin(entry)


def _message(backend: Backend, file: str, line: int, error: Exception) -> str:
    whose = "neuri's code for" if file.startswith(_PACKAGE) else "the plug-in"
    what = f"{type(error).__name__}: {error}"
    return f"{whose} {backend.name} is at fault, not its compiler: {file}, line {line}: {what}"


def _own_fault(backend: Backend, error: Exception) -> str:
    if type(error) not in _MISTAKES:
        return ""
    entries = _entries(error)
    while len(entries) > 1 and _only_looks_up(entries[-1]):
        entries.pop()
    failed = entries[-1]
    if _file(failed) == "<string>" and len(entries) > 1 and _file(entries[-2]).startswith(_PACKAGE):
        # These are lines that a built-in back end executes. A model's source has a file name.
        entries.pop()
    file, line = _file(entries[-1]), entries[-1].tb_lineno
    if not (file.startswith(_PACKAGE) or file in _class_files(backend)):
        return ""
    if not _is_mistake(error, failed):
        return ""
    if file.startswith(f"{_PACKAGE}execution{os.sep}"):
        # `compile` does not take, or does not return, what it should.
        file, line = _definition(backend, "compile")
    return _message(backend, file, line, error)


def method_fault(backend: Backend, method: str, error: Exception) -> str:
    """Say where a method that only reads errors, such as `gist`, raised one itself."""
    file, line = _definition(backend, method)
    lines = [entry.tb_lineno for entry in _entries(error) if _file(entry) == file]
    return _message(backend, file, lines[-1] if lines else line, error)


def blame(backend: Backend, stage: str, error: BaseException) -> Blame:
    """Decide what an exception from `compile`, or from the function that it returned, means."""
    if not isinstance(error, Exception):
        return Blame()
    if isinstance(error, SetupError):
        return Blame(is_setup=True)
    fault = _own_fault(backend, error)
    # A plug-in may state a gap by a failed look-up in its table of kernels.
    if fault and not isinstance(error, LookupError):
        return Blame(own_fault=fault)
    method = "signal_of"
    try:
        if number := backend.signal_of(error):
            return Blame(signal=number)
        method = "unsupported"
        return Blame(True) if backend.unsupported(stage, error) else Blame(own_fault=fault)
    except Exception as second:
        return Blame(own_fault=method_fault(backend, method, second))
