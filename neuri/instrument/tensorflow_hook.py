"""Instrumenting TensorFlow through its op callbacks.

A callback runs after its operator. It changes the results in the list that is about to be
returned, and runs the operator again if there is a `before` hook.
"""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context as eager
from tensorflow.python.eager import execute, record
from tensorflow.python.framework import op_callbacks, op_def_registry

from neuri.formats.inventory.operator_names import onnx_type
from neuri.instrument.core import Context, Tensor, announce, run_with_hooks

_REARRANGING = ("Identity", "Transpose", "Reshape", "Cast", "Squeeze", "ExpandDims")
# Its operands are the result's sizes, the filter and the image.
_ORDERS = {"Conv2DBackpropInput": [2, 1]}


def _is_backward() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "_gradient_function" for frame, _ in frames)


def _in_place_of(old: Any, new: Any) -> Any:
    """Return `new`, routing its gradient to `old`, which the tape has recorded."""
    if old.shape != new.shape or old.dtype != new.dtype:
        return new
    record.record_operation("Instrumented", [new], [old], lambda gradient: [gradient])
    return new


class _Call:
    def __init__(self, name: str, inputs: Any, attrs: Any, outputs: Any) -> None:
        self._name, self._inputs, self._attrs, self._outputs = name, inputs, attrs, outputs
        self._order = _ORDERS.get(name, range(len(inputs)))
        self.operands = [inputs[index] for index in self._order]

    def to_numpy(self, tensor: Any) -> Any:
        return tensor.numpy()

    def from_numpy(self, data: Any, like: Any) -> Any:
        like = self._outputs[0] if like is None and data.dtype.kind == "f" else like
        return tf.constant(data if like is None else data.astype(like.dtype.as_numpy_dtype))

    def run(self, operands: list[Any]) -> list[Any]:
        inputs = list(self._inputs)
        for index, tensor in zip(self._order, operands, strict=True):
            inputs[index] = tensor
        count, attrs = len(self._outputs), tuple(self._attrs or ())
        return list(execute.quick_execute(self._name, count, inputs, attrs, eager.context()))


class _Callback:
    def __init__(self) -> None:
        self._weights: set[int] = set()
        self._is_busy = False

    def __call__(self, op: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> None:
        name = tf.compat.as_str(op)
        if self._is_busy or not outputs or not tf.executing_eagerly():
            return
        if name == "ReadVariableOp" or (name in _REARRANGING and inputs[0]._id in self._weights):
            self._weights.add(outputs[0]._id)
        definition = op_def_registry.get(name)
        # A stateful operator cannot run twice, and a handle is not an array.
        is_plain = all(x.dtype.is_numpy_compatible for x in (*inputs, *outputs))
        if definition is None or definition.is_stateful or not is_plain:
            return
        self._is_busy = True
        try:
            self._instrument(_Call(name, inputs, attrs, outputs), name, attrs or (), outputs)
        finally:
            self._is_busy = False

    def _instrument(self, call: _Call, name: str, attrs: Any, outputs: Any) -> None:
        named = {
            key: value.decode() if isinstance(value, bytes) else value
            for key, value in zip(attrs[::2], attrs[1::2], strict=True)
        }
        context = Context(
            onnx_type(name) or name,
            name,
            "tensorflow",
            tuple(
                Tensor(x.dtype.name, tuple(x.shape), x._id in self._weights) for x in call.operands
            ),
            named,
            backward=_is_backward(),
            channels_last=not str(named.get("data_format")).startswith("NC"),
        )
        if announce(context):
            results = run_with_hooks(context, call.operands, call, list(outputs))
            for index, (old, new) in enumerate(zip(outputs, results, strict=True)):
                outputs[index] = old if new is old else _in_place_of(old, new)
                if old._id in self._weights:
                    self._weights.add(new._id)


@contextmanager
def op_callback() -> Iterator[None]:
    """Install the callback, and run each `tf.function` eagerly meanwhile."""
    callback, was_eager = _Callback(), tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)
        tf.config.run_functions_eagerly(was_eager)
