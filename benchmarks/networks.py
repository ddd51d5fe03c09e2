"""Real networks that need no download, for `real_models.py` and the tests."""

from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


def light_network(name: str, seed: int = 0) -> onnx.ModelProto:
    """One of ONNX's own, with random weights for the constant ones that it is shipped with."""
    model, rng = onnx.load(LIGHT / f"light_{name}.onnx"), np.random.default_rng(seed)
    graph = model.graph
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    factors = {
        name for node in nodes if node.op_type == "BatchNormalization" for name in node.input[1::3]
    }
    factors |= {node.input[0] for node in nodes if node.op_type == "Unsqueeze"}
    for node in (node for node in graph.node if node.op_type == "ConstantOfShape"):
        shape, name = shapes[node.input[0]].tolist(), node.output[0]
        data = rng.standard_normal(shape, np.float32)
        if name in factors:
            data = 0.7 + np.abs(data) / 10
        else:
            data *= (2 / prod(sorted(shape)[-1:] if shape[0] == 1 else shape[1:] or [200])) ** 0.5
        graph.initializer.append(numpy_helper.from_array(data, name))
    read = {name for node in nodes for name in node.input}
    kept = [tensor for tensor in graph.initializer if tensor.name in read]
    inputs = [info for info in graph.input if info.name in read and info.name not in shapes]
    whole = onnx.helper.make_graph(nodes, graph.name, inputs, graph.output, kept)
    return onnx.helper.make_model(whole, ir_version=7, opset_imports=model.opset_import)


def resnet18(width: int = 64) -> Any:
    """In PyTorch, with random weights and statistics."""
    import torch
    from torch import nn

    def layer(given: int, made: int, kernel: int, stride: int) -> list[Any]:
        norm = nn.BatchNorm2d(made)
        norm.running_mean.normal_(0, 0.1), norm.running_var.uniform_(0.3, 0.6)
        return [nn.Conv2d(given, made, kernel, stride, kernel // 2, bias=False), norm]

    class Block(nn.Module):
        def __init__(self, given: int, made: int) -> None:
            super().__init__()
            step = made // given
            self.main = nn.Sequential(
                *layer(given, made, 3, step), nn.ReLU(True), *layer(made, made, 3, 1)
            )
            self.skip = nn.Sequential(*(layer(given, made, 1, step) if step > 1 else []))

        def forward(self, x: Any) -> Any:
            return torch.relu(self.main(x) + self.skip(x))

    torch.manual_seed(0)
    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    stem = [*layer(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 1000)]
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head).eval()
