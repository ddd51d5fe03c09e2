"""Comparing a compiled PyTorch program with eager mode, excusing what rounding explains."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from neuri.abstract.intervals import TOLERANCES
from neuri.abstract.outputs import OutputKind
from neuri.abstract.program_result import CallResult, ProgramResult, Variant
from neuri.abstract.tensor import Array
from neuri.oracles.compare import MARGIN, plain
from neuri.oracles.verdict import Aspect

# (relative, absolute). The latter scales with the tensor's median magnitude, if that is above 1.
_TOLERANCES = TOLERANCES | {
    "bfloat16": (5e-2, 2e-2),
    "complex64": TOLERANCES["float32"],
    "complex128": TOLERANCES["float64"],
}
# The plain run shows where eager mode disagrees with itself on contiguous copies.
_RERUNS = (Variant(), Variant(float64=True), *(Variant(noise=n) for n in (1, -1, 2, -2, 3, -3)))
# A gradient also has a kink where two elements differ by a constant, as in a margin loss. One
# time in four the noise moves both alike and misses it, so gradients get more runs.
_GRADIENT_RERUNS = (*_RERUNS, *(Variant(noise=n * sign) for n in range(4, 13) for sign in (1, -1)))
# A float that moves by this much of itself is at a pole or a step, where no margin is safe.
_JUMP = 0.5


class Difference(NamedTuple):
    call: int
    kind: OutputKind
    # Among the call's outputs for a result, and among its tensor arguments otherwise.
    index: int  # type: ignore[assignment]
    aspect: Aspect
    text: str
    # For aliasing: the input that the output shares memory with.
    input_index: int = -1


# Returns one call's results in each of the variants that got so far.
_Reruns = Callable[[Sequence[Variant]], dict[Variant, CallResult]]


def first_difference(
    got: ProgramResult,
    reference: ProgramResult,
    rerun: Callable[[Variant], ProgramResult | None],
) -> Difference | None:
    """Return the first way in which `got` differs from the reference that nothing excuses.

    `rerun` runs eager mode in a variant, and returns None if that raised. It is called only on a
    mismatch, and once at most for each variant.
    """
    if reference.undefined:
        return None
    run = cache(rerun)

    def reruns_of(call: int) -> _Reruns:
        return lambda variants: {
            variant: result.calls[call]
            for variant in variants
            if (result := run(variant)) is not None and call < len(result.calls)
        }

    pairs = list(enumerate(zip(got.calls, reference.calls, strict=True)))
    for call, (actual, expected) in pairs:
        if reference.nondeterministic:
            found = _dtype_differences(call, actual, expected)
        else:
            found = _array_differences(call, actual, expected, reruns_of(call))
        if difference := next(found, None):
            return difference
    for call, (actual, expected) in pairs:
        if difference := _new_alias(call, actual, expected, reruns_of(call)):
            return difference
    return None


def _arrays(result: CallResult) -> dict[tuple[OutputKind, int], Array]:
    groups = {
        OutputKind.RESULT: enumerate(result.outputs),
        OutputKind.INPUT_AFTER: enumerate(result.inputs_after or ()),
        OutputKind.GRADIENT: (result.gradients or {}).items(),
    }
    return {(kind, index): data for kind, group in groups.items() for index, data in group}


def _dtype(data: Array) -> str:
    return data.dtype.names[0] if data.dtype.names else data.dtype.name


def _wrong_dtype(got: Array, expected: Array) -> str:
    return f"has dtype {_dtype(got)}, expected {_dtype(expected)}"


def _dtype_differences(call: int, got: CallResult, expected: CallResult) -> Iterator[Difference]:
    if len(got.outputs) != len(expected.outputs):
        return
    actual = _arrays(got)
    for key, data in _arrays(expected).items():
        if key in actual and _dtype(actual[key]) != _dtype(data):
            yield Difference(call, *key, Aspect.DTYPE, _wrong_dtype(actual[key], data))


def _array_differences(
    call: int, got: CallResult, expected: CallResult, reruns: _Reruns
) -> Iterator[Difference]:
    if (count := len(got.outputs)) != (wanted := len(expected.outputs)):
        if all(len(other.outputs) == wanted for other in reruns(_RERUNS).values()):
            what = "is missing" if count < wanted else "is one too many"
            text = f"{what}: the number of outputs is {count}, expected {wanted}"
            yield Difference(call, OutputKind.RESULT, min(count, wanted), Aspect.SHAPE, text)
        return
    # Gradients of different sets of outputs are different quantities.
    same_outputs = got.differentiated in (None, expected.differentiated)
    arrays = _arrays(got)
    for key, data in _arrays(expected).items():
        if key not in arrays or (key[0] is OutputKind.GRADIENT and not same_outputs):
            continue
        actual = arrays[key]
        same_type = _dtype(actual) == _dtype(data) and actual.shape == data.shape
        if same_type:
            actual = np.where(_left_open(key[0], actual, data, expected), data, actual)
        if same_type and not _off(actual, data).any():
            continue
        results = reruns(_GRADIENT_RERUNS if key[0] is OutputKind.GRADIENT else _RERUNS)
        others = {variant: _arrays(result).get(key) for variant, result in results.items()}
        if wrong := _unexcused(actual, data, others):
            yield Difference(call, *key, *wrong)


def _left_open(kind: OutputKind, got: Array, expected: Array, call: CallResult) -> Array | bool:
    """Mark the elements at which infinities and NaN leave more than one answer right."""
    inputs = [plain(data) for data in call.inputs_after or ()]
    if kind is OutputKind.GRADIENT:
        # PyTorch's notes on autograd call it arbitrary where the function is not defined.
        if not all(np.isfinite(data).all() for data in inputs):
            return True
        # A NaN from finite inputs is an accident of eager mode's formula, such as inf / inf.
        return np.asarray(np.isnan(plain(expected)))
    if not any(np.isinf(data).any() for data in inputs):
        return False
    # Of two equal formulas, one may have `inf - inf` or `0 * inf` and the other not.
    one, other = plain(got), plain(expected)
    return np.asarray((np.isnan(one) & np.isinf(other)) | (np.isinf(one) & np.isnan(other)))


def _unexcused(
    got: Array, expected: Array, reruns: dict[Variant, Array | None]
) -> tuple[Aspect, str] | None:
    """Say what is wrong with an array, unless the same array in the reruns excuses it."""
    others = [other for other in reruns.values() if other is not None]
    if len(others) < len(reruns):
        return None
    if _dtype(got) != _dtype(expected):
        dtypes = {_dtype(x) for how, x in zip(reruns, others, strict=True) if not how.float64}
        return None if _dtype(got) in dtypes else (Aspect.DTYPE, _wrong_dtype(got, expected))
    if any(other.shape != expected.shape for other in others):
        return None
    if got.shape != expected.shape:
        return Aspect.SHAPE, f"has shape {list(got.shape)}, expected {list(expected.shape)}"
    off = _off(got, expected, _allowance(expected, others))
    if not off.any():
        return None
    at = np.unravel_index(np.where(off, _distance(got, expected), -1.0).argmax(), got.shape)
    return Aspect.VALUES, (
        f"at index {[int(index) for index in at]} is {plain(got)[at]!s}, "
        f"expected {plain(expected)[at]!s}; {np.count_nonzero(off)} of {got.size} elements are off"
    )


def _wide(data: Array) -> Array:
    data = plain(data)
    return data.astype(np.complex128 if data.dtype.kind == "c" else np.float64)


def _distance(one: Array, other: Array) -> Array:
    """Return how far apart the elements are: 0 for two NaNs, infinite for a NaN and a number."""
    with np.errstate(all="ignore"):
        one, other = _wide(one), _wide(other)
        same = (one == other) | (np.isnan(one) & np.isnan(other))
        if other.dtype.kind == "c":
            # Which parts of a complex infinity are NaN depends on the formula.
            same |= ~np.isfinite(one) & ~np.isfinite(other)
        distance = np.abs(one - other)
    return np.where(same, 0.0, np.where(np.isnan(distance), np.inf, distance))


def _magnitude(data: Array) -> Array:
    with np.errstate(all="ignore"):
        size = np.abs(_wide(data))
    return np.where(np.isfinite(size), size, 0.0)


def _median(data: Array) -> float:
    """Return the lower median, which one large element of two does not move."""
    middle = (data.size - 1) // 2
    return float(np.partition(data.ravel(), middle)[middle])


def _tolerance(expected: Array) -> Array:
    relative, absolute = _TOLERANCES[_dtype(expected)]
    size = _magnitude(expected)
    return np.asarray(relative * size + absolute * max(_median(size), 1.0))


def _off(got: Array, expected: Array, allowance: Array | float = 0.0) -> Array:
    """Mark the elements that are further out than the tolerance and the allowance together."""
    unequal = np.asarray(plain(got) != plain(expected))
    if not unequal.any():
        return unequal
    if _dtype(expected) not in _TOLERANCES:
        return np.asarray(unequal & (allowance == 0))
    return np.asarray(_distance(got, expected) > _tolerance(expected) + allowance)


def _allowance(expected: Array, others: list[Array]) -> Array:
    """Return how far each element may be out, given the reruns: infinite if it is not judged."""
    spread = np.zeros(expected.shape)
    if _dtype(expected) not in _TOLERANCES:
        for other in others:
            spread[plain(other) != expected] = np.inf
        return spread
    for other in others:
        spread = np.maximum(spread, _distance(other, expected))
    size = _magnitude(expected)
    jumps = spread > np.maximum(_JUMP * size, _tolerance(expected))
    # Where terms cancel, one element's spread may be small by chance, so it gets at least the
    # usual one. The limit keeps jumps in most elements from excusing the rest.
    _, absolute = _TOLERANCES[_dtype(expected)]
    usual = min(_median(spread), absolute * float(size.max()))
    with np.errstate(over="ignore"):
        return np.where(jumps, np.inf, MARGIN * np.maximum(spread, usual))


def _new_alias(
    call: int, got: CallResult, expected: CallResult, reruns: _Reruns
) -> Difference | None:
    if got.aliases is None or expected.aliases is None:
        return None
    if len(got.outputs) != len(expected.outputs):
        return None
    for pair in sorted(got.aliases - expected.aliases):
        if not any(pair in (other.aliases or ()) for other in reruns(_RERUNS).values()):
            text = "shares memory with an input, and in eager mode does not"
            return Difference(call, OutputKind.RESULT, pair[0], Aspect.ALIASING, text, pair[1])
    return None
