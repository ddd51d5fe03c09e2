"""Reading `torch.jit.save` files: source, which is parsed here, and a tree of modules.

Calls of submodules and functions are followed, as `inlined_graph` does.
"""

import ast
import zipfile
from pathlib import Path
from typing import Any

from neuri.formats.inventory.aten import role_of
from neuri.formats.inventory.entries import Entry, Inventory, Port
from neuri.formats.inventory.stub_unpickler import Stub, load_stubs
from neuri.util import limits
from neuri.util.safe_read import read_member

_STORAGES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
}
_DEEPEST = 100
_Scope = dict[str, Any]


def _stored(name: str, tensor: Any) -> Port:
    (_, storage, *_), _, shape, *_ = tensor.arguments
    kind = storage.origin.removeprefix("torch.").removesuffix("Storage")
    return Port(name, _STORAGES.get(kind, kind), tuple(shape))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Stub) and value.origin.startswith("torch._utils._rebuild_tensor")


def _ports(value: Any) -> list[Port]:
    if isinstance(value, Port):
        return [value]
    return [port for item in value for port in _ports(item)] if isinstance(value, list) else []


class _Module:
    def __init__(self, data: Stub, path: str) -> None:
        self.data, self.path = data, path

    def attribute(self, name: str) -> Any:
        state, path = self.data.state, f"{self.path}.{name}".lstrip(".")
        value = state.get(name) if isinstance(state, dict) else None
        if _is_tensor(value):
            return _stored(path, value)
        return _Module(value, path) if isinstance(value, Stub) else value


class _Reader:
    def __init__(self, sources: dict[str, str], expand: bool) -> None:
        self.entries: list[Entry] = []
        self._steps = 0
        self._expand, self._inner, self._paths = expand, 0, [""]
        self._definitions: dict[str, Any] = {
            f"{module}.{item.name}": item
            for module, text in sources.items()
            for item in ast.parse(text).body
            if isinstance(item, ast.ClassDef | ast.FunctionDef)
        }

    def method(self, module: _Module, name: str) -> Any:
        body = getattr(self._definitions.get(module.data.origin), "body", ())
        return next((item for item in body if getattr(item, "name", "") == name), None)

    def call(self, function: Any, arguments: list[Any]) -> Any:
        if len(self._paths) > _DEEPEST:
            raise ValueError("its calls are nested too deeply")
        owner = arguments[0] if arguments else None
        self._paths.append(owner.path if isinstance(owner, _Module) else self._paths[-1])
        scope = dict(zip([item.arg for item in function.args.args], arguments, strict=False))
        self._block(function.body, scope)
        self._paths.pop()
        return scope.get("return")

    def _add(self, operator: str, arguments: list[Any]) -> Port:
        inputs, name = _ports(arguments), f"{operator.rpartition(':')[2]}_{len(self.entries)}"
        # The file has no result types, so take the dtype of a weight or an operand.
        floats = [port.dtype for port in inputs if "float" in port.dtype]
        dtype = next(iter(floats), inputs[0].dtype if inputs else "")
        path = f"{self._paths[-1]}/{name}".lstrip("/")
        result = Port(path, "" if operator == "aten::size" else dtype)
        role = role_of(operator, arguments[-1] if arguments else None)
        if self._expand or not self._inner:
            entry = Entry(path, operator, inputs, [result], role, is_inner=bool(self._inner))
            self.entries.append(entry)
        return result

    def _called(self, node: ast.Call, scope: _Scope) -> Any:
        self._steps += 1
        limits.check("the TorchScript", self._steps, "nodes", limits.NODES)
        text, callee = ast.unparse(node.func), node.func
        arguments = [self._value(item, scope) for item in (*node.args, *node.keywords)]
        if text.startswith("torch."):
            return self._add(f"aten::{text.removeprefix('torch.')}", arguments)
        if text.startswith("ops.") and not text.startswith("ops.prim."):
            return self._add("::".join(text.split(".")[1:]), arguments)
        if text == "getattr" and isinstance(arguments[0], _Module):
            return arguments[0].attribute(arguments[1])
        if isinstance(callee, ast.Attribute):
            owner = self._value(callee.value, scope)
            if isinstance(owner, _Module) and (method := self.method(owner, callee.attr)):
                return self.call(method, [owner, *arguments])
        function = self._value(callee, scope)
        if isinstance(function, ast.FunctionDef):
            return self.call(function, arguments)
        return arguments[-1] if arguments else None

    def _value(self, node: Any, scope: _Scope) -> Any:
        if isinstance(node, ast.Call):
            return self._called(node, scope)
        if isinstance(node, ast.Name):
            return scope.get(node.id)
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.keyword):
            return self._value(node.value, scope)
        if isinstance(node, ast.Attribute):
            owner = self._value(node.value, scope)
            if isinstance(owner, _Module):
                return owner.attribute(node.attr)
            return self._definitions.get(ast.unparse(node))
        parts = ast.iter_child_nodes(node)
        return [self._value(part, scope) for part in parts if isinstance(part, ast.expr)]

    def _assign(self, target: Any, value: Any, scope: _Scope) -> None:
        if isinstance(target, ast.Name):
            scope[target.id] = value
        elif isinstance(target, ast.Tuple):
            is_paired = isinstance(value, list) and len(value) == len(target.elts)
            for index, part in enumerate(target.elts):
                self._assign(part, value[index] if is_paired else value, scope)

    def _control(self, statement: Any, scope: _Scope) -> None:
        test = statement.iter if isinstance(statement, ast.For) else statement.test
        condition, before = self._value(test, scope), dict(scope)
        operator = "prim::If" if isinstance(statement, ast.If) else "prim::Loop"
        result = self._add(operator, [condition])
        self._inner += 1
        self._block([*statement.body, *statement.orelse], scope)
        self._inner -= 1
        if not self._expand:
            for name, value in scope.items():
                if isinstance(value, Port) and value is not before.get(name):
                    scope[name] = value._replace(name=result.name)

    def _block(self, statements: list[ast.stmt], scope: _Scope) -> None:
        for statement in statements:
            if isinstance(statement, ast.If | ast.For | ast.While):
                self._control(statement, scope)
            elif isinstance(statement, ast.With):
                self._block(statement.body, scope)
            elif (expression := getattr(statement, "value", None)) is not None:
                value = self._value(expression, scope)
                scope |= {"return": value} if isinstance(statement, ast.Return) else {}
                for target in getattr(statement, "targets", [getattr(statement, "target", None)]):
                    self._assign(target, value, scope)


def read(path: Path, expand: bool) -> Inventory:
    with zipfile.ZipFile(path) as archive:
        files = {name.partition("/")[2]: name for name in archive.namelist()}
        sources = {
            name[5:-3].replace("/", "."): read_member(archive, files[name]).decode()
            for name in files
            if name.startswith("code/") and name.endswith(".py")
        }
        root = _Module(load_stubs(read_member(archive, files["data.pkl"])), "")
        traced = files.get("traced_inputs.pkl")
        examples = load_stubs(read_member(archive, traced)).get("forward", []) if traced else []
    reader = _Reader(sources, expand)
    if (forward := reader.method(root, "forward")) is None:
        raise ValueError("it has no forward method")
    inputs = [
        _stored(item.arg, examples[at])
        if examples[at:] and _is_tensor(examples[at])
        else Port(item.arg)
        for at, item in enumerate(forward.args.args[1:])
    ]
    results = _ports(reader.call(forward, [root, *inputs]))
    outputs = [Port(f"output_{index}") for index in range(len(results))]
    note = "TorchScript stores no types of results, so each dtype is that of a weight or an operand"
    return Inventory("TorchScript", inputs, outputs, reader.entries, [note])
