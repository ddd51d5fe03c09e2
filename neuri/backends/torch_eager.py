"""PyTorch with no compiler: what a compiler's wrong answer is checked against."""

import io
from typing import Any

from neuri.backends._pytorch import PyTorchBackend, as_array, exported, instantiate


class TorchEager(PyTorchBackend):
    name = "torch_eager"
    timeout = 20.0

    def native(self, model: Any) -> dict[str, bytes]:
        import torch

        buffer = io.BytesIO()
        torch.save(instantiate(model)[1].state_dict(), buffer)
        return {"model.pth": buffer.getvalue()}

    def as_onnx(self, model: Any) -> bytes:
        return exported(model)

    def native_weights(self, path: str) -> dict[str, Any] | None:
        import torch

        state = torch.load(path, "cpu", weights_only=True)
        return {name: as_array(tensor) for name, tensor in state.items()}


BACKEND = TorchEager
