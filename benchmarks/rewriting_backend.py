"""A back end that applies legal rewrites at random, and then runs unoptimised ONNX Runtime.

    neuri fuzz backend.type=benchmarks/rewriting_backend.py

Each rewrite is an identity over the real numbers, or a choice that ONNX leaves open. So a wrong
result at the level `rewritten` that is right at `none` is a false alarm.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from random import Random
from typing import Any, ClassVar

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from neuri.backends.base import Compiled
from neuri.backends.onnxruntime import OnnxRuntime

_FLOATS = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
# How often a rewrite's result is rewritten in turn.
_DEPTH = 3
_INVERSE = {"Add": "Sub", "Sub": "Add", "Mul": "Div", "Div": "Mul"}
_SUMS, _PRODUCTS = ("Add", "Sub"), ("Mul", "Div")
# Operators whose result is multiplied by a scalar if their first operand is.
_LINEAR = ("MatMul", "ReduceSum", "ReduceMean", "Transpose", "Reshape", "Neg", "AveragePool")

# A tensor's name, a constant, or (operator or node to copy, *operands).
Expression = Any


class Rewriter:
    """Rewrites one model. Each rule yields expressions that equal a node's result."""

    def __init__(self, model: onnx.ModelProto, random: Random) -> None:
        self._model, self._random = model, random
        graph = onnx.shape_inference.infer_shapes(model).graph
        infos = {
            x.name: x.type.tensor_type for x in (*graph.input, *graph.value_info, *graph.output)
        }
        self._constants = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
        self._dtypes = {name: info.elem_type for name, info in infos.items()}
        self._dtypes |= {x.name: x.data_type for x in graph.initializer}
        self._shapes = {
            name: tuple(dim.dim_value for dim in info.shape.dim)
            for name, info in infos.items()
            if info.HasField("shape") and all(dim.HasField("dim_value") for dim in info.shape.dim)
        }
        self._shapes |= {name: data.shape for name, data in self._constants.items()}
        self._producers: dict[str, NodeProto] = {}
        self._nodes: list[NodeProto] = []
        self._names = 0
        self.applied: Counter[str] = Counter()

    def rewritten(self) -> onnx.ModelProto:
        for node in self._model.graph.node:
            self._add(node, _DEPTH)
        nodes = [NodeProto.FromString(node.SerializeToString()) for node in self._nodes]
        del self._model.graph.node[:]
        self._model.graph.node.extend(nodes)
        return self._model

    def _add(self, node: NodeProto, depth: int) -> None:
        result, dtype = node.output[0], self._dtypes.get(node.output[0], 0)
        rules = self._FLOAT_RULES if dtype in _FLOATS else (Rewriter.saturate,)
        options = [(rule, new) for rule in rules if depth for new in rule(self, node)]
        self._producers[result] = node
        # A node that a rewrite made is left alone more often, or few would keep their form.
        if not options or self._random.random() < (0.1 if depth == _DEPTH else 0.5):
            self._nodes.append(node)
            return
        rule, expression = self._random.choice(options)
        self.applied[rule.__name__] += 1
        name = self._written(expression, dtype, depth - 1)
        self._nodes.append(helper.make_node("Identity", [name], [result]))
        if self._random.random() < 0.5:
            self._producers[result] = self._producers[name]

    def _written(self, expression: Expression, dtype: int, depth: int) -> str:
        """Add an expression's nodes, and return the name of its result."""
        if isinstance(expression, str):
            return expression
        self._names += 1
        name = f"rewritten{self._names}"
        if not isinstance(expression, tuple):
            data = np.asarray(expression, helper.tensor_dtype_to_np_dtype(dtype))
            self._model.graph.initializer.append(numpy_helper.from_array(data, name))
            self._dtypes[name], self._shapes[name] = dtype, data.shape
            return name
        head, *operands = expression
        if head == "Cast":
            inner, within, self._dtypes[name] = operands
            source = self._written(inner, within, 0)
            node = helper.make_node("Cast", [source], [name], to=self._dtypes[name])
        else:
            names = [self._written(operand, dtype, depth) for operand in operands]
            node = helper.make_node(head if isinstance(head, str) else head.op_type, names, [name])
            node.attribute.extend(() if isinstance(head, str) else head.attribute)
            self._dtypes[name] = dtype
        self._add(node, depth)
        return name

    def _made_by(self, name: str, kinds: Collection[str]) -> NodeProto | None:
        node = self._producers.get(name)
        return node if node is not None and node.op_type in kinds else None

    def _nested(
        self, node: NodeProto, outer: Collection[str], inner: Collection[str]
    ) -> Iterator[tuple[NodeProto, str]]:
        """Yield each way to read a node as `outer(inner(...), other)`."""
        if node.op_type in outer:
            a, b = node.input
            for first, other in [(a, b), (b, a)] if node.op_type in ("Add", "Mul") else [(a, b)]:
                if made := self._made_by(first, inner):
                    yield made, other

    def _is_constant(self, name: str, holds: Callable[[Any], Any]) -> bool:
        return name in self._constants and bool(np.all(holds(self._constants[name])))

    def distribute(self, node: NodeProto) -> Iterator[Expression]:
        for total, factor in self._nested(node, _PRODUCTS, _SUMS):
            yield total.op_type, *[(node.op_type, term, factor) for term in total.input]
        for side in (0, 1) if node.op_type == "MatMul" else ():
            both = self._made_by(node.input[side], _SUMS)
            if both and self._shapes.get(both.input[0], 0) == self._shapes.get(both.input[1]):
                a, b = node.input
                products = [("MatMul", a, x) if side else ("MatMul", x, b) for x in both.input]
                yield both.op_type, *products

    def factor(self, node: NodeProto) -> Iterator[Expression]:
        for product, other in self._nested(node, _SUMS, _PRODUCTS):
            kind, (a, b), second = product.op_type, product.input, self._made_by(other, _PRODUCTS)
            for x, k in [(a, b), (b, a)] if kind == "Mul" else [(a, b)]:
                if second and second.op_type == kind and second.input[1] == k:
                    yield kind, (node.op_type, x, second.input[0]), k
                if second and second.op_type == kind == "Mul" and second.input[0] == k:
                    yield kind, (node.op_type, x, second.input[1]), k
                if self._is_constant(k, lambda data: (abs(data) > 1 / 8) & (abs(data) < 8)):
                    yield kind, (node.op_type, x, (_INVERSE[kind], other, k)), k

    def reassociate(self, node: NodeProto) -> Iterator[Expression]:
        outer = node.op_type
        for group in (_SUMS, _PRODUCTS):
            for first, c in self._nested(node, group, group):
                inner, (a, b) = first.op_type, first.input
                yield inner, (outer, a, c), b
                # (a / b) * c is a / (b / c) only if c is not 0.
                if (inner, outer) != ("Div", "Mul") or self._is_constant(c, lambda x: x != 0):
                    yield inner, a, (outer if inner == group[0] else _INVERSE[outer], b, c)
            if outer == group[1] and (second := self._made_by(node.input[1], group)):
                b, c = second.input
                yield _INVERSE[second.op_type], (outer, node.input[0], b), c

    def reciprocal(self, node: NodeProto) -> Iterator[Expression]:
        if node.op_type == "Div":
            yield "Mul", node.input[0], ("Reciprocal", node.input[1])

    def fused_multiply_add(self, node: NodeProto) -> Iterator[Expression]:
        dtype, wide = self._dtypes[node.output[0]], TensorProto.DOUBLE
        for product, other in self._nested(node, _SUMS, ("Mul",)) if dtype != wide else ():
            a, b, c = (("Cast", name, dtype, wide) for name in (*product.input, other))
            yield "Cast", (node.op_type, ("Mul", a, b), c), wide, dtype

    def move_scale(self, node: NodeProto) -> Iterator[Expression]:
        weighted = ("MatMul", "Conv", "ConvTranspose", "Gemm")
        for first, k in self._nested(node, _PRODUCTS, (*_LINEAR, *weighted, "Relu")):
            x, *rest = first.input
            if self._shapes.get(k) != ():
                continue
            if first.op_type in weighted:
                yield first, x, *[name and (node.op_type, name, k) for name in rest]
            if first.op_type in _LINEAR or (
                first.op_type == "Relu" and self._is_constant(k, lambda data: data > 0)
            ):
                yield first, (node.op_type, x, k), *rest
        scaled = self._made_by(node.input[0], _PRODUCTS) if node.op_type in _LINEAR else None
        if scaled and self._shapes.get(scaled.input[1]) == ():
            yield scaled.op_type, (node, scaled.input[0], *node.input[1:]), scaled.input[1]

    def spell_out(self, node: NodeProto) -> Iterator[Expression]:
        if node.op_type == "Pow" and self._shapes.get(node.input[1]) == ():
            if self._is_constant(node.input[1], lambda data: data == 2):
                yield "Mul", node.input[0], node.input[0]
        elif node.op_type == "Sum" and len(node.input) > 1:
            yield "Add", node.input[0], ("Sum", *node.input[:0:-1])

    def hard_swish(self, node: NodeProto) -> Iterator[Expression]:
        for clip, x in self._nested(node, ("Mul",), ("Clip",)):
            shifted = self._made_by(clip.input[0], ("Add",))
            if shifted and shifted.input[0] == x and len(clip.input) == 3:
                limits = [self._constants.get(name) for name in (shifted.input[1], *clip.input[1:])]
                if [np.asarray(limit).tolist() for limit in limits] == [3, 0, 6]:
                    yield "Mul", ("Mul", x, (_HARD_SIGMOID, x)), 6

    def quantise_in_floats(self, node: NodeProto) -> Iterator[Expression]:
        """Quantise and dequantise by one formula over the range, as FakeQuantize does."""
        is_float32 = self._dtypes[node.output[0]] == TensorProto.FLOAT
        if node.op_type != "DequantizeLinear" or len(node.input) < 3 or not is_float32:
            return
        first = self._made_by(node.input[0], ("QuantizeLinear",))
        scale, zero = map(self._constants.get, node.input[1:])
        if not first or first.input[1:] != node.input[1:] or scale is None or zero is None:
            return
        if not scale.ndim and scale > 0:
            limits = np.iinfo(zero.dtype)
            low, high = (np.float32(end - int(zero)) * scale for end in (limits.min, limits.max))
            steps = limits.max - limits.min
            clipped = ("Sub", ("Clip", first.input[0], low, high), low)
            rounded = ("Round", ("Mul", ("Div", clipped, high - low), steps))
            # Casts to the same type keep the formula from being rewritten in turn.
            formula = ("Add", ("Mul", ("Div", rounded, steps), high - low), low)
            yield "Cast", formula, TensorProto.FLOAT, TensorProto.FLOAT

    def saturate(self, node: NodeProto) -> Iterator[Expression]:
        narrow, wide = TensorProto.UINT8, TensorProto.FLOAT
        if node.op_type in ("Add", "Sub", "Mul") and self._dtypes.get(node.output[0]) == narrow:
            exact = (node.op_type, *[("Cast", name, narrow, wide) for name in node.input])
            yield "Cast", ("Clip", exact, 0, 255), wide, narrow

    _FLOAT_RULES = (
        distribute,
        factor,
        reassociate,
        reciprocal,
        fused_multiply_add,
        move_scale,
        spell_out,
        hard_swish,
        quantise_in_floats,
    )


_HARD_SIGMOID = helper.make_node("HardSigmoid", [], [], alpha=1 / 6, beta=0.5)


class Rewriting(OnnxRuntime):
    name = "rewriting"
    formats = ("onnx",)
    levels = ("none", "rewritten")
    pass_switch = ""
    # How often each rule was applied to the last model.
    applied: ClassVar[Counter[str]] = Counter()

    def compile(self, model: Any, level: str, enter: Callable[[str], None]) -> Compiled:
        if level == "rewritten":
            rewriter = Rewriter(onnx.load_from_string(model), Random(zlib.crc32(model)))
            model, Rewriting.applied = rewriter.rewritten().SerializeToString(), rewriter.applied
        return super().compile(model, "none", enter)

    def passes(self, level: str) -> list[str]:
        return []

    def vary(self, random: Random) -> dict[str, Any]:
        return {}

    def fired(self, model: Any) -> list[str]:
        return []

    def script(self, operators: Collection[str]) -> Any:
        return None


BACKEND = Rewriting
