"""Tracing a user's function into straight-line calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from neuri.abstract.samples import Trace, TracedCall
from neuri.backends.torch_calls.arguments import Snapshot, expressions, snapshot
from neuri.backends.torch_calls.printing import print_call
from neuri.backends.torch_calls.recording import intercepted
from neuri.backends.torch_calls.replay import replay
from neuri.backends.torch_calls.tensors import stored, tensors_in

# Relative and absolute. A replay runs without gradients, for which PyTorch may pick other kernels.
_TOLERANCE = 1e-2


def _unrepeated(value: Any, seen: set[int]) -> Any:
    """Replace each repeat of a tensor by a view of it, so that its uses can be told apart."""
    import torch

    if isinstance(value, torch.Tensor):
        is_repeat = id(value) in seen
        seen.add(id(value))
        return value[...] if is_repeat else value
    if type(value) in (list, tuple):
        return type(value)(_unrepeated(item, seen) for item in value)
    if type(value) is dict:
        return {key: _unrepeated(item, seen) for key, item in value.items()}
    return value


class _Recording:
    """What the function did on one occasion. Tensors are known by their ids."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        import torch

        self.calls: list[TracedCall] = []
        # Of every tensor that no recorded call made.
        self.snapshots: dict[int, Snapshot] = {}
        # The ids of those that are used, by name.
        self.inputs: dict[str, int] = {}
        self.random_state = torch.get_rng_state()
        self._names: dict[int, str] = {}
        self._storages: dict[int, Any] = {}
        # While a tensor lives, no other gets its id or its storage.
        self._alive: list[Any] = []
        self._result_count = 0
        self._refusal = ""
        args = _unrepeated(args, set())
        self.arguments = [self._name(tensor) for tensor in tensors_in(args)]
        try:
            with intercepted(self._call):
                returned = function(*args)
        except Exception as error:
            reason = self._refusal or f"it raises {type(error).__name__}: {error}"
            raise ValueError(reason) from error
        if self._refusal:
            raise ValueError(self._refusal)
        if returned is not None and not tensors_in(returned):
            raise ValueError(f"it returns {type(returned).__name__}, not tensors")
        self.outputs = tuple(map(self._name, tensors_in(returned)))
        self.results = [tensor.detach().clone() for tensor in tensors_in(returned)]

    def _notice(self, tensor: Any) -> None:
        if id(tensor) not in self._names and id(tensor) not in self.snapshots:
            self._alive.append(tensor)
            self.snapshots[id(tensor)] = snapshot(tensor, self._storages)

    def _name(self, tensor: Any) -> str:
        """Return the tensor's latest name. One that has none becomes an input."""
        self._notice(tensor)
        if id(tensor) not in self._names:
            name = self._names[id(tensor)] = f"x{len(self.inputs)}"
            self.inputs[name] = id(tensor)
        return self._names[id(tensor)]

    def _new_name(self, tensor: Any) -> str:
        self._alive.append(tensor)
        name = self._names[id(tensor)] = f"v{self._result_count}"
        self._result_count += 1
        return name

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = tensors_in([args, kwargs])
        for tensor in given:
            # If it cannot be stored, that matters only once a recorded call uses it.
            with contextlib.suppress(ValueError):
                self._notice(tensor)
        returned = function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        results = [args[0]] if name == "__setitem__" else tensors_in(returned)
        writes = name == "__set__" or (name.endswith("_") and not name.endswith("__"))
        if results or writes:
            try:
                printed = print_call(function, args, kwargs)
                operands = tuple(map(self._name, printed.tensors))
            except ValueError as error:
                # What a factory such as `torch.tensor(array)` makes is simply another input.
                if given and not self._refusal:
                    self._refusal = f"a call cannot be recorded: {error}"
            else:
                names = tuple(map(self._new_name, results))
                self.calls.append(TracedCall(printed.function, printed.expression, operands, names))
        return returned

    def snapshots_for(self, last: _Recording) -> dict[str, Snapshot]:
        """Return what the inputs of the last occasion were on this one."""
        if self.arguments != last.arguments:
            raise ValueError("it is not given the same number of tensors each time")
        ids = last.inputs | {name: self.inputs[name] for name in self.arguments}
        return {name: self.snapshots[key] for name, key in ids.items() if key in self.snapshots}


def _check(traced: Trace, last: _Recording) -> None:
    """Raise ValueError unless replaying the trace gives what the function gave."""
    import torch

    torch.set_rng_state(last.random_state)
    try:
        results = replay(traced, traced.arguments[-1])
    except Exception as error:
        raise ValueError(f"its recorded calls fail when they are run again: {error}") from error
    if any("empty" in call.function for call in traced.calls):
        return
    try:
        torch.testing.assert_close(
            results, last.results, rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True
        )
    except AssertionError as error:
        reason = "its recorded calls give other results, as they do under autocast or with NumPy"
        raise ValueError(reason) from error


def _runs(traced: Trace, arguments: dict[str, str]) -> bool:
    with contextlib.suppress(Exception):
        replay(traced, arguments)
        return True
    return False


def trace(fn: Callable[..., Any], inputs: Any) -> Trace:
    """Call a function and record its calls. Raise ValueError, with the reason, if that fails.

    `inputs` is its arguments, a list of them for several calls in turn, or a function that returns
    either. Numbers are recorded as they were in the last call, and an earlier call is left out if
    the trace cannot run on its tensors.
    """
    import torch

    with torch.enable_grad():
        given = inputs() if callable(inputs) else inputs
        occasions = given if isinstance(given, list) else [given]
        if not occasions or not all(isinstance(args, tuple) for args in occasions):
            raise ValueError("its inputs are neither a tuple nor a list of tuples")
        *earlier, last = [_Recording(fn, args) for args in occasions]
        if not last.calls:
            raise ValueError("it makes no call to PyTorch that can be seen from Python")
        data = {name: stored(last.snapshots[key].tensor) for name, key in last.inputs.items()}
        traced = Trace(data, {}, (), tuple(last.calls), last.outputs)
        for recording in (*earlier, last):
            extended = dict(traced.constants)
            arguments = expressions(recording.snapshots_for(last), data, extended)
            longer = traced._replace(constants=extended, arguments=(*traced.arguments, arguments))
            if recording is last or _runs(longer, arguments):
                traced = longer
        _check(traced, last)
    return traced
