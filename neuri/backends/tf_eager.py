"""TensorFlow with no compiler: what a compiler's wrong answer is checked against."""

import tempfile
from pathlib import Path
from typing import Any

from neuri.backends._tensorflow import TensorFlowBackend


class TensorFlowEager(TensorFlowBackend):
    name = "tf_eager"
    targets = ("cpu", "cuda")
    has_gradients = True
    timeout = 20.0

    def native(self, model: Any) -> dict[str, bytes]:
        import tensorflow as tf

        module, saved = model.module(), tf.Module()
        saved.model = module.Model(model.weights)
        saved.__call__ = tf.function(saved.model, module.SIGNATURE, autograph=False)
        with tempfile.TemporaryDirectory() as folder:
            tf.saved_model.save(saved, f"{folder}/saved_model", saved.__call__)
            files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
            return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


BACKEND = TensorFlowEager
