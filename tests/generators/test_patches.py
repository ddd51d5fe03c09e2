from pathlib import Path

import onnx
import pytest

from neuri.abstract.dtypes import F32
from neuri.errors import UsageError
from neuri.formats.onnx.writer import to_onnx
from neuri.generators.generate import drop_unsatisfiable, generate
from neuri.generators.settings import METHODS, Settings
from neuri.generators.space import Space
from tests.helpers import generated

every_method = pytest.mark.parametrize("method", METHODS)
CONV_NETS = {"include": ("core.NCHWConv2d", "core.ReLU"), "dtype_choices": (F32,)}


def patch(conditions, op="core.NCHWConv2d", scope="global"):
    Path("patch.py").write_text(
        "from neuri.abstract.arith import *\n"
        "from neuri.abstract.extension import patch_requires\n"
        f"@patch_requires({scope!r}, {op!r})\n"
        f"def rule(self, inputs):\n    return {conditions}\n"
    )
    return ("patch.py",)


def operands(tests, op, position):
    graphs = [case.graph for case, *_ in tests]
    for graph in graphs:
        onnx.checker.check_model(to_onnx(graph), full_check=True)
    return [g.types[n.inputs[position]].shape for g in graphs for n in g.nodes if n.op == op]


@every_method
def test_z3_meets_a_patch_that_draws_would_not(method):
    files = patch("[nnsmith_eq(nnsmith_mul(self.kernel_h_size, self.kernel_w_size), 221)]")
    tests = generated(6, method=method, patch_requires=files, rank_choices=(4,), **CONV_NETS)
    weights = operands(tests, "core.NCHWConv2d", 1)
    assert len(weights) >= 6
    assert {height * width for _, _, height, width in weights} == {221}


@every_method
def test_patch_sees_input_types_and_python_operators_work(method):
    conditions = "[inputs[0].shape[-1] % 37 == 0, inputs[0].dtype == 'float32']"
    files = patch(conditions, "Softmax")
    tests = generated(6, method=method, patch_requires=files, include=("Softmax", "Add"))
    shapes = operands(tests, "core.Softmax", 0)
    assert shapes
    assert all(shape[-1] % 37 == 0 for shape in shapes)


def test_shipped_patch_is_found_by_name():
    tests = generated(6, patch_requires=("large_kernels.py",), **CONV_NETS)
    assert min(min(shape[2:]) for shape in operands(tests, "core.NCHWConv2d", 1)) > 3


def test_patch_for_a_back_end_holds_for_that_one_alone():
    settings = Settings(patch_requires=patch("[self.kernel_h_size == 1]", scope="tvm"), **CONV_NETS)

    def heights(backend):
        tests = [generate(Space(settings, backend), seed) for seed in range(10)]
        return {shape[2] for shape in operands(tests, "core.NCHWConv2d", 1)}

    assert heights("tvm") == {1}
    assert len(heights("onnxruntime")) > 1


def test_unsatisfiable_patch_takes_its_operator_out_with_a_warning():
    files = patch("[self.kernel_h_size > 3, self.kernel_h_size < 3]")
    space = Space(Settings(patch_requires=files, **CONV_NETS))
    drop_unsatisfiable(space)
    assert "the patch rule in patch.py" in space.warnings()[0]
    assert {node.op for node in generate(space, 0).case.graph.nodes} == {"core.ReLU"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["[self.kernel_h_sise > 3]"], "line 5.*did you mean 'kernel_h_size'"),
        (["[True]", "core.NCHWConv2"], "did you mean 'core.NCHWConv2d'"),
        (["[True]", "Conv", "globl"], "did you mean 'global'"),
        (["None"], "must return a list of conditions"),
        (["[1 +]"], "SyntaxError"),
    ],
)
def test_faulty_patch_gets_a_clear_message(arguments, message):
    with pytest.raises(UsageError, match=message):
        generated(5, patch_requires=patch(*arguments), **CONV_NETS)
