"""The tools that come with neuri."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from neuri.instrument.core import Context, Tool

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_Shape = tuple[int, ...]


class Traced(NamedTuple):
    kind: str
    name: str
    inputs: tuple[_Shape, ...]
    outputs: tuple[_Shape, ...]
    backward: bool


class Tracer(Tool):
    """Lists in `calls` every operator that ran, with its shapes."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Traced] = []
        self.on(backward=None)(self._trace)

    def _trace(self, op: Context) -> None:
        def note(*results: Any) -> None:
            shapes = [tuple(x.shape for x in tensors) for tensors in (op.inputs, results)]
            self.calls.append(Traced(op.kind, op.name, shapes[0], shapes[1], op.backward))

        op.after(note)


class Timer(Tool):
    """Sums `seconds` and `calls` by operator kind."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: dict[str, float] = {}
        self.calls: Counter[str] = Counter()
        self.on(backward=None)(self._time)

    def _time(self, op: Context) -> None:
        began: list[float] = []

        def stop(*results: Any) -> None:
            self.seconds[op.kind] = self.seconds.get(op.kind, 0.0) + time.perf_counter() - began[0]
            self.calls[op.kind] += 1

        op.before(lambda *operands: began.append(time.perf_counter()))
        op.after(stop)


def _convolution(image: _Shape, weights: _Shape, channels_last: bool) -> int:
    """Count multiplications. Each weight is used once at each position of `image`.

    `image` is the result of a Conv, or the input of a ConvTranspose.
    """
    return prod(image) // image[-1 if channels_last else 1] * prod(weights)


def _multiplications(op: Context, results: Sequence[_Shape]) -> int:
    a, b, *others = (tensor.shape for tensor in op.inputs)
    if not all(map(prod, (a, b, *results))):
        return 0
    if op.kind in ("Conv", "ConvTranspose"):
        return _convolution(results[0] if op.kind == "Conv" else a, b, op.channels_last)
    if op.name == "aten::convolution_backward":
        once = _convolution(b if op.attrs["transposed"] else a, others[0], False)
        return once * sum(op.attrs["output_mask"][:2])
    if op.name == "Conv2DBackpropFilter":
        return _convolution(others[0], results[0], op.channels_last)
    is_turned = any(op.attrs.get(name) for name in ("transA", "transpose_a", "adj_x"))
    return prod(results[0]) * a[-2 if is_turned else -1]


class FlopCounter(Tool):
    """Counts `flops` of convolutions and matrix products by kind, at two per multiply-add."""

    def __init__(self) -> None:
        super().__init__()
        self.flops: Counter[str] = Counter()
        others = ("aten::baddbmm", "aten::convolution_backward", "Conv2DBackpropFilter")
        self.on(*_PRODUCTS, *others, backward=None)(self._count)

    @property
    def total(self) -> int:
        return self.flops.total()

    def _count(self, op: Context) -> None:
        def add(*results: Any) -> None:
            self.flops[op.kind] += 2 * _multiplications(op, [y.shape for y in results])

        op.after(add)


def _flip_a_bit(data: Any, rng: np.random.Generator) -> Any:
    bits = data.view(f"u{data.itemsize}")
    mask = np.left_shift(1, rng.integers(0, 8 * data.itemsize, data.shape).astype(bits.dtype))
    return (bits ^ mask.astype(bits.dtype)).view(data.dtype)


class ErrorInjector(Tool):
    """Damages a share of the elements of float results. `injected` counts them.

    By default one random bit of each is flipped. `error` maps the chosen values to others instead.
    """

    def __init__(
        self,
        kinds: Collection[str] = _PRODUCTS,
        rate: float = 1e-3,
        error: Callable[[Any], Any] | None = None,
        seed: int = 0,
        backward: bool | None = False,
    ) -> None:
        super().__init__()
        if not 0 <= rate <= 1:
            raise ValueError(f"rate must be from 0 to 1, not {rate}")
        self.injected = 0
        self._rate, self._rng = rate, np.random.default_rng(seed)
        self._error = error or (lambda data: _flip_a_bit(data, self._rng))
        names = [kinds] if isinstance(kinds, str) else kinds
        self.on(*names, backward=backward)(lambda op: op.after(self._damage))

    def _damage(self, *results: Any) -> list[Any]:
        damaged = [y.copy() if y.dtype.kind == "f" else y for y in results]
        for data in (y for y in damaged if y.dtype.kind == "f"):
            chosen = self._rng.random(data.shape) < self._rate
            data[chosen] = self._error(data[chosen])
            self.injected += int(chosen.sum())
        return damaged


class Pruner(Tool):
    """Zeroes the smallest share of each weight tensor in convolutions and matrix products.

    The model's own weights stay as they are. Biases are left alone.
    """

    def __init__(self, sparsity: float = 0.5) -> None:
        super().__init__()
        if not 0 <= sparsity <= 1:
            raise ValueError(f"sparsity must be from 0 to 1, not {sparsity}")
        self._sparsity = sparsity
        self.on(*_PRODUCTS, "aten::convolution_backward", backward=None)(self._prune)

    def _pruned(self, weights: Any) -> Any:
        if not (count := int(weights.size * self._sparsity)):
            return weights
        # Use a threshold, so that equal weights are treated alike in any layout.
        threshold = np.partition(np.abs(weights), count - 1, axis=None)[count - 1]
        return np.where(np.abs(weights) <= threshold, 0, weights)

    def _prune(self, op: Context) -> None:
        factors = op.inputs[: 3 if op.name == "aten::convolution_backward" else 2]
        chosen = [at for at, x in enumerate(factors) if x.is_weight and len(x.shape) > 1]
        if chosen:
            op.before(lambda *xs: [self._pruned(x) if i in chosen else x for i, x in enumerate(xs)])
