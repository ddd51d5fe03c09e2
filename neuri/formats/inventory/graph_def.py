"""Reading a SavedModel or a frozen GraphDef by TensorFlow's message types, without loading it."""

import graphlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from neuri.formats.inventory.entries import NO_OP, TRAINING, Entry, Inventory, Port
from neuri.util.limits import MODEL_BYTES, NODES, check
from neuri.util.safe_read import read_bytes, safe_join

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_NO_OPS = re.compile(
    r"Const|Placeholder\w*|Identity\w*|NoOp|StopGradient|Assert|VarHandleOp|ReadVariableOp|VariableV2"
)
_TRAINING = re.compile(r"(Resource)?(Sparse)?Apply\w+|Assign\w*|\w+Grad(V\d)?|(Save|Restore)V2")
_DTYPE_ATTRIBUTES = ("T", "dtype", "SrcT", "Tparams", "Ta")
_DEEPEST = 100


def _tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    import tensorflow

    return tensorflow


def _dtype(number: int) -> str:
    return str(_tensorflow().as_dtype(number).base_dtype.name) if number else ""


def _shape(shape: Any) -> tuple[int | None, ...] | None:
    return None if shape.unknown_rank else tuple(d.size if d.size >= 0 else None for d in shape.dim)


def _source(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


def _in_order(nodes: Sequence[Any], ends: Sequence[str] | None = None) -> list[Any]:
    """Sort the nodes that `ends` need, or all, topologically. Loops' back edges are ignored."""
    by_name = {node.name: node for node in nodes}
    sorter, waiting = graphlib.TopologicalSorter[str](), list(by_name if ends is None else ends)
    seen = set(waiting)
    while waiting:
        node = by_name[waiting.pop(0)]
        sources = [name for name in map(_source, node.input) if name in by_name]
        sorter.add(node.name, *[name for name in sources if by_name[name].op != "NextIteration"])
        waiting += [name for name in sources if name not in seen]
        seen.update(sources)
    return [by_name[name] for name in sorter.static_order()]


def _role(operator: str) -> str:
    if _NO_OPS.fullmatch(operator):
        return NO_OP
    return TRAINING if _TRAINING.fullmatch(operator) else ""


def _attributes(node: Any) -> dict[str, Any]:
    attr, found = node.attr, dict[str, Any]()
    is_first = "data_format" in attr and attr["data_format"].s.startswith(b"NC")
    for old, new in (("strides", "strides"), ("dilations", "dilations"), ("ksize", "kernel_shape")):
        if old in attr:
            found[new] = tuple(attr[old].list.i[2:] if is_first else attr[old].list.i[1:-1])
    if "padding" in attr and attr["padding"].s in (b"SAME", b"VALID"):
        found["auto_pad"] = "VALID" if attr["padding"].s == b"VALID" else "SAME_UPPER"
    return found | {name: attr[name].f for name in ("epsilon", "alpha") if name in attr}


class _Reader:
    def __init__(self, graph: Any, expand: bool) -> None:
        self._functions = {function.signature.name: function for function in graph.library.function}
        self._expand, self._steps = expand, 0
        # What each argument of an inlined function, and each result of its call, stands for.
        self._aliases: dict[str, str] = {}
        self._ports: dict[str, Port] = {}

    def _resolved(self, reference: str, prefix: str) -> str:
        name, index = prefix + _source(reference), reference.rpartition(":")[2]
        result = f"{name}:{index if index.isdigit() else 0}"
        return self._aliases.get(result, name)

    def _body(self, name: str, given: list[str], prefix: str, inner: bool) -> Iterator[Entry]:
        if prefix.count("//") > _DEEPEST:
            raise ValueError("its calls are nested too deeply")
        function = self._functions[name]
        for argument, source in zip(function.signature.input_arg, given, strict=False):
            self._aliases[f"{prefix}{argument.name}:0"] = source
        yield from self.entries(_in_order(function.node_def), prefix, inner)
        for index, result in enumerate(function.signature.output_arg):
            source = function.ret[result.name]
            self._aliases[f"{prefix[:-2]}:{index}"] = self._resolved(source, prefix)

    def entries(
        self, nodes: Sequence[Any], prefix: str = "", inner: bool = False
    ) -> Iterator[Entry]:
        for node in nodes:
            self._steps += 1
            check("the graph", self._steps, "nodes", NODES)
            name, attr = prefix + node.name, node.attr
            given = [self._resolved(item, prefix) for item in node.input if item[:1] != "^"]
            if node.op in _CALLS or node.op in self._functions:
                called = attr["f"].func.name if node.op in _CALLS else node.op
                yield from self._body(called, given, f"{name}//", inner)
                continue
            dtype = next((_dtype(attr[key].type) for key in _DTYPE_ATTRIBUTES if key in attr), "")
            shapes = attr["_output_shapes"].list.shape if "_output_shapes" in attr else ()
            shapes = shapes or ([attr["shape"].shape] if "shape" in attr else ())
            self._ports[name] = result = Port(name, dtype, _shape(shapes[0]) if shapes else None)
            inputs = [self._ports.get(item, Port(item))._replace(dtype=dtype) for item in given]
            role = _role(node.op)
            shown = name.rpartition("//")[2] if not inner else name.replace("//", "/")
            yield Entry(shown, node.op, inputs, [result], role, _attributes(node), is_inner=inner)
            for key in sorted(attr) if self._expand else ():
                for function in [attr[key].func, *attr[key].list.func]:
                    if function.name:
                        yield from self._body(function.name, [], f"{name}/{key}//", True)


def _signature_ports(infos: Mapping[str, Any]) -> list[Port]:
    return [Port(key, _dtype(x.dtype), _shape(x.tensor_shape)) for key, x in sorted(infos.items())]


def read_saved_model(path: Path, expand: bool) -> Inventory:
    """Read what the serving signature computes, without the code that saves and restores."""
    _tensorflow()
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    content = read_bytes(safe_join(path, "saved_model.pb") if path.is_dir() else path, MODEL_BYTES)
    meta = SavedModel.FromString(content).meta_graphs[0]
    keys = sorted(key for key in meta.signature_def if not key.startswith("__"))
    if not keys:
        raise ValueError("it was saved with no signature")
    key = "serving_default" if "serving_default" in keys else keys[0]
    signature = meta.signature_def[key]
    nodes = _in_order(meta.graph_def.node, [_source(y.name) for y in signature.outputs.values()])
    entries = list(_Reader(meta.graph_def, expand).entries(nodes))
    ports = _signature_ports(signature.inputs), _signature_ports(signature.outputs)
    notes = [f"the signature is {key}"] if len(keys) > 1 else []
    return Inventory("SavedModel", *ports, entries, notes)


def read_graph_def(path: Path, expand: bool) -> Inventory:
    from google.protobuf import text_format

    graph = _tensorflow().compat.v1.GraphDef()
    if path.suffix.lower() == ".pbtxt":
        text_format.Parse(read_bytes(path, MODEL_BYTES).decode("utf-8-sig"), graph)
    else:
        graph.ParseFromString(read_bytes(path, MODEL_BYTES))
    if not graph.node:
        raise ValueError("it has no node")
    entries = list(_Reader(graph, expand).entries(_in_order(graph.node)))
    read = {_source(item) for node in graph.node for item in node.input}
    ports = {entry.outputs[0].name: entry.outputs[0] for entry in entries}
    inputs = [ports[node.name] for node in graph.node if node.op == "Placeholder"]
    ends = [n.name for n in graph.node if n.name not in read and n.input and n.op != "NoOp"]
    return Inventory("GraphDef", inputs, [ports.get(name, Port(name)) for name in ends], entries)
