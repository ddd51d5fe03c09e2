"""The Format records of PyTorch and TensorFlow, whose models are Python source."""

from typing import Any

from neuri.abstract.dtypes import BF16, FRAMEWORK_DTYPES, DType
from neuri.abstract.graph import Graph, InvalidGraph, Node
from neuri.abstract.op import Call, Conditions, Op
from neuri.abstract.source import Source
from neuri.formats.base import Format, ModelScript
from neuri.formats.python.codegen import MAIN_GUARD, as_variables
from neuri.formats.python.draw_idioms import with_idioms
from neuri.formats.python.literals import assigned
from neuri.formats.python.program_writer import as_recorded
from neuri.formats.python.tensorflow_writer import ends_in_transpose, to_tensorflow
from neuri.formats.python.torch_writer import to_torch
from neuri.formats.storage.oracle_file import npz_bytes

SOURCE, WEIGHTS = "model.py", "weights.npz"
_TORCH_TO_ARRAY = """\
actual = actual.detach().cpu()
actual = (actual.float() if actual.dtype == torch.bfloat16 else actual).numpy()"""


def _check(model: Source) -> None:
    try:
        compile(model.text, SOURCE, "exec")
    except SyntaxError as error:
        raise InvalidGraph(f"its source is not valid Python: {error}") from error


def _script(model: Source, graph: Graph) -> ModelScript:
    text = model.text.partition(MAIN_GUARD)[0]
    imports, _, body = text.partition("\n\n")
    return ModelScript(
        imports,
        f"{body.strip()}\n\n\n{assigned('weights', dict(model.weights))}",
        argument="Source(TEXT, weights, example)",
        argument_setup=f"TEXT = {text!a}\n",
        argument_imports="from neuri.abstract.source import Source",
        example=model.example,
    )


def _torch_script(model: Source, graph: Graph) -> ModelScript:
    return _script(model, graph)._replace(to_array=_TORCH_TO_ARRAY, dtype="torch.{}")


def _torch_name(graph: Graph, node: Node) -> str:
    try:
        return as_recorded(graph, node).op
    except InvalidGraph:
        return ""


def _source_format(name: str, dtypes: tuple[DType, ...], **fields: Any) -> Format:
    """Make the record of a format that is written from the operators' lowerings of that name."""

    def op_dtypes(op: Op, opsets: tuple[int, ...]) -> tuple[DType, ...]:
        lowering = op.lowerings.get(name)
        return tuple(dtype for dtype in dtypes if dtype not in lowering.lacks) if lowering else ()

    def requires(call: Call) -> Conditions:
        yield call.x.dtype in dtypes
        yield from call.lowerable(name)

    return Format(
        name=name,
        dtypes=dtypes,
        op_dtypes=op_dtypes,
        requires=requires,
        is_traced=True,
        check=_check,
        rename=as_variables,
        files={
            SOURCE: lambda model: model.text.encode(),
            WEIGHTS: lambda model: npz_bytes(model.weights),
        },
        **fields,
    )


TORCH = _source_format(
    "torch",
    FRAMEWORK_DTYPES,
    has_gradients=True,
    has_recorded_calls=True,
    call_name=_torch_name,
    write=to_torch,
    script=_torch_script,
    compiler="pt2",
    eager="torch_eager",
    file_backends={"TorchScript": ("torchjit", "torch_eager", "onnxruntime")},
    exports_onnx=True,
    add_idioms=with_idioms,
)
TENSORFLOW = _source_format(
    "tensorflow",
    tuple(dtype for dtype in FRAMEWORK_DTYPES if dtype is not BF16),
    has_gradients=True,
    write=to_tensorflow,
    script=_script,
    compiler="xla",
    eager="tf_eager",
    file_backends={"TFLite": ("tflite", "tvm")},
    ends_in_transpose=ends_in_transpose,
)
