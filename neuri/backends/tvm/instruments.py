"""Observing TVM: the passes that run, the code that they make, and each kernel's time."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from neuri.backends.base import Kernel

_PIPELINE = re.compile("sequential|pipeline", re.IGNORECASE)


def pass_trace(passes: list[str], modules: dict[str, Any]) -> Any:
    """An instrument that lists the passes, and keeps the last module that has Relax and TIR."""
    import tvm

    @tvm.instrument.pass_instrument
    class Trace:
        def run_before_pass(self, module: Any, info: Any) -> None:
            passes.append(str(info.name))
            if info.name == "CallTIRRewrite":
                modules["legalised"] = module

        def run_after_pass(self, module: Any, info: Any) -> None:
            if str(info.name).startswith("tirx.") and module.functions_items():
                modules["lowered"] = module

    return Trace()


def change_trace(changed: dict[str, bool]) -> Any:
    """An instrument that records whether each pass has changed the module. It skips pipelines."""
    import tvm
    import tvm_ffi

    before: list[Any] = []

    @tvm.instrument.pass_instrument
    class Trace:
        def run_before_pass(self, module: Any, info: Any) -> None:
            before.append(module)

        def run_after_pass(self, module: Any, info: Any) -> None:
            old, name = before.pop(), str(info.name)
            if not _PIPELINE.search(name) and not changed.get(name):
                changed[name] = not (old.same_as(module) or tvm_ffi.structural_equal(old, module))

    return Trace()


def sources(module: Any, file_format: str) -> list[str]:
    own = [module.inspect_source(file_format)] if module.kind in ("llvm", "c") else []
    return own + [text for inner in module.imports for text in sources(inner, file_format)]


def dump(folder: str, passes: list[str], modules: dict[str, Any], built: dict[str, Any]) -> None:
    """Write what the build has produced so far to `folder`."""
    import tvm

    texts = {f"{name}.py": module.script() for name, module in modules.items()}
    texts["passes.txt"] = "".join(f"{name}\n" for name in passes)
    texts["target.txt"] = f"{built['target']}\nthreads: {tvm.runtime.num_threads()}\n"
    if executable := built.get("executable"):
        texts["bytecode.txt"] = executable.as_text()
        is_c = built["target"].kind.name == "c"
        for name, key in {"c": "c"}.items() if is_c else {"ll": "ll", "s": "asm"}.items():
            texts[f"kernels.{name}"] = "\n".join(sources(executable.mod, key))
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        Path(folder, name).write_text(text)


def timed_kernels(machine: Any, run: Callable[[], object], runs: int) -> list[list[Kernel]]:
    """Time each run's kernels. The virtual machine calls `instrument` before and after each."""
    found: list[list[Kernel]] = []
    began = 0.0

    def instrument(function: Any, name: str, before: bool, result: Any, *arguments: Any) -> int:
        nonlocal began
        if not before and not name.startswith(("vm.builtin", "shape_func")):
            seconds, kind = time.perf_counter() - began, name.removeprefix("fused_")
            shape = tuple(getattr(arguments[-1], "shape", ())) if arguments else ()
            words = [word.rstrip("0123456789") or word for word in kind.split("_")]
            found[-1].append(Kernel(str(name), "_".join(words), began, seconds, shape))
        began = time.perf_counter()
        return 0

    machine.set_instrument(instrument)
    for _ in range(runs):
        found.append([])
        run()
    return found
