"""Turning TVM's options into Python source, which both `compile` and a reproducer run."""

import inspect
import platform
import re
from collections.abc import Iterator, Mapping
from typing import Any

from neuri.backends.tvm import schedules

# It runs at every level, as TVM advises for inference.
_DECOMPOSE = "DecomposeOpsForInference"
# That pass takes every batch norm for inference, and its twin takes every one for training.
# Without either, each gets the kernel for its own mode.
_UNLESS_TRAINING = 'if "training=True" not in module.script():'
GRAPH_REWRITES = (
    "CanonicalizeBindings",
    "EliminateCommonSubexpr",
    "FoldConstant",
    "RemoveRedundantReshape",
    "ExpandMatmulOfSum",
    "ReorderPermuteDimsAfterConcat",
    "ReorderTakeAfterMatmul",
    "AdjustMatmulOrder",
    "CombineParallelMatmul",
    "DeadCodeElimination",
)
GRAPH_PASSES = (_DECOMPOSE, *GRAPH_REWRITES)
# Among the disabled passes, this stands for LLVM's own.
LLVM = "LLVM"
# To disable one of these is to leave it out. TVM's own pipeline runs FoldConstant too.
_LEFT_OUT = {*GRAPH_PASSES, LLVM} - {"FoldConstant"}
_SAME_MACHINE = {"arm64": "aarch64", "amd64": "x86_64"}


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Join nested keys with dots. The settings of a TIR pass stay one dict."""
    for key, value in config.items():
        if isinstance(value, dict) and not re.fullmatch(r"(tirx|s_tir)\.[A-Z]\w+", prefix + key):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


class BuildScript:
    def __init__(self, options: Mapping[str, Any], level: str, device: str) -> None:
        self.options, self._level, self._device = options, level, device
        self._disabled = list(options["disabled_passes"])
        self.pass_config = dict(_flat(options["pass_config"]))

    @property
    def runs(self) -> bool:
        return bool(self.options["rpc"]) or self.runs_here

    @property
    def runs_here(self) -> bool:
        """Whether this machine can run the code, and is to."""
        arch, *rest = self.options["mtriple"].split("-")
        here = platform.machine().lower()
        is_here = _SAME_MACHINE.get(arch, arch) == _SAME_MACHINE.get(here, here) and "linux" in rest
        return (is_here or not arch) and not (self.options["compile_only"] or self.options["rpc"])

    @property
    def host(self) -> dict[str, Any]:
        options = self.options
        host = {"kind": options["kind"]}
        host |= {key: options[key] for key in ("mtriple", "mcpu", "mabi") if options[key]}
        host |= {"mattr": list(options["mattr"])} if options["mattr"] else {}
        if options["kind"] == "llvm" and (self._level == "none" or LLVM in self._disabled):
            host["opt-level"] = 0
        return host | ({"num-cores": options["threads"]} if options["threads"] > 1 else {})

    def target_lines(self) -> list[str]:
        """Lines that set `device` and `target`."""
        texts = {key: ascii(value) for key, value in self.host.items()}
        if self.host.get("mcpu") == "host":
            texts["mcpu"] = "tvm.target.codegen.llvm_get_system_cpu()"
        host = "{" + ", ".join(f"{key!a}: {text}" for key, text in texts.items()) + "}"
        lines = [f"device, target = tvm.{self._device}(), tvm.target.Target({host})"]
        gpu = "target = tvm.target.Target(tvm.target.Target.from_device(device), target)"
        return [*lines, gpu] if self._device == "cuda" else lines

    def _context(self, instruments: str) -> str:
        level = self.options["opt_level"]
        default = 0 if self._level == "none" else 3
        context: dict[str, Any] = {"opt_level": default if level < 0 else level}
        disabled = [name for name in self._disabled if name not in _LEFT_OUT]
        context |= {"disabled_pass": disabled} if disabled else {}
        context |= {"config": self.pass_config} if self.pass_config else {}
        words = [f"{key}={value!a}" for key, value in context.items()]
        return ", ".join([*words, f"instruments={instruments}"] if instruments else words)

    def _scheduling(self) -> Iterator[str]:
        options = self.options
        seed, folder, threads = options["schedule_seed"], options["database"], options["threads"]
        if seed or folder:
            yield 'module = relax.get_pipeline("zero")(module)'
        if options["tune_trials"]:
            yield f"tune(module, target, {folder!a}, {options['tune_trials']}, {threads})"
        if folder:
            yield "meta_schedule()"
            yield "with target:"
            yield f"    module = relax.transform.MetaScheduleApplyDatabase({folder!a})(module)"
        if seed:
            yield f"module = scheduled(module, {seed}, {max(threads, 2)})"

    def _build(self) -> str:
        # Only the target's pipeline binds loops to a GPU's threads. The C target has no pipeline.
        fuses = self._level in ("fused", "all") or self._device == "cuda"
        if self.options["kind"] == "c":
            arguments = 'relax.get_pipeline("zero")(module), target' if fuses else "module, target"
        else:
            pipeline = ", relax_pipeline=relax.get_default_pipeline(target)" if fuses else ""
            arguments = f"module, target{pipeline}"
        if (mode := self.options["exec_mode"]) == "bytecode":
            return f"tvm.compile({arguments})"
        return f"relax.build({arguments}, exec_mode={mode!a})"

    def build_lines(self, may_train: bool, instruments: str = "") -> list[str]:
        """Lines that build `executable` from `module`, which `may_train` a batch norm."""
        names = GRAPH_PASSES if self._level == "all" else (_DECOMPOSE,)
        steps = [
            f"module = relax.transform.{n}()(module)" for n in names if n not in self._disabled
        ]
        if may_train and _DECOMPOSE not in self._disabled:
            steps[:1] = [_UNLESS_TRAINING, f"    {steps[0]}"]
        if layout := self.options["layout"]:
            layouts = {"relax.nn.conv2d": [layout, layout.replace("N", "O").replace("C", "I")]}
            steps.append(f"module = relax.transform.ConvertLayout({layouts!a})(module)")
        steps += [*self._scheduling(), f"executable = {self._build()}"]
        context = f"with tvm.transform.PassContext({self._context(instruments)}):"
        return [context, *[f"    {step}" for step in steps]]

    def load_lines(self) -> list[str]:
        """Lines that load `executable` into `machine`."""
        if self.options["kind"] != "c":
            return ["machine = relax.VirtualMachine(executable, device)"]
        return [
            "import tempfile",
            "with tempfile.TemporaryDirectory() as folder:",
            '    executable.export_library(f"{folder}/model.so")',
            '    library = tvm.runtime.load_module(f"{folder}/model.so")',
            "machine = relax.VirtualMachine(library, device)",
        ]

    def helper_lines(self) -> list[str]:
        """The source of the functions that `build_lines` calls."""
        seed, folder = self.options["schedule_seed"], self.options["database"]
        needed: list[Any] = [schedules.meta_schedule] if seed or folder else []
        needed += [schedules.sampled, schedules.scheduled] if seed else []
        return list(map(inspect.getsource, needed))
