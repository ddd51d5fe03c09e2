"""Apache TVM, through Relax's front ends."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from random import Random
from typing import Any, ClassVar

from neuri.backends.base import Backend, Compiled, Kernel, Script
from neuri.backends.tflite import TfLite
from neuri.backends.tvm import instruments, remote, schedules
from neuri.backends.tvm.build_script import GRAPH_REWRITES, LLVM, BuildScript
from neuri.backends.tvm.frontends import FRONT_ENDS
from neuri.backends.tvm.results import as_array
from neuri.backends.tvm.validate_options import validate

# The pipelines' passes that can be switched off.
_FUSING_PASSES = ("FoldConstant", "FuseOps")
_LOOP_PASSES = ("tirx.StorageRewrite", "tirx.CommonSubexprElim", LLVM)
# TVM raises the same classes for a missing feature and for a bug, so the message decides.
_IMPORTER_LIMITS = re.compile(
    r"not (yet |currently )?supported|unsupported|only .*(supported|supports?)|unknown dtype"
    r"|requires the input tensor to have float dtype|is unknown at compile time"
    r"|must be a constant|for Relax frontend|Missing outputs during"
    r"|does not support(?! ShapeExpr)|requires (a statically known|dimensions names to match)",
    re.IGNORECASE,
)
_CODEGEN_LIMITS = re.compile(
    r"power only applies to float|unknown intrinsic|Unsupported coordinate_transformation_mode"
    r"|only supports? |Unsupported input dtype"
)
# What TVM lacks and does not say so: sizes that it cannot know, broadcasting, and some dtypes.
_MISSING_FEATURES = (
    r"tensor of unknown shape|CodeGenVM cannot emit|symbolic extent|Check failed: \(tensor_ty\)"
    r"|gamma and beta shapes do not match|requires the input gamma|dtype mismatch between input"
    r"|same datatype for both operands, in R\.power|Cannot decide m\w+_value for type\S*bool"
    r"|requires the input (indices|new shape)|has no attribute 'value'|value to be constant int"
)
# By default, kernels are built with fast maths, whose Tanh and Pow are far off on purpose.
_ON_CUDA = {"TVM_CUDA_COMPILE_MODE": "nvcc", "TVM_CUDA_NVCC_NO_FAST_MATH": "1"}
_CONVERTER = re.compile(r"onnx_frontend\.py:(?!ONNXGraphImporter)\w+\.")
# Messages quote whole IR nodes, which bury the point and differ from one model to the next.
_VERBOSE = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r'ir\.Op\(span=.*?name="([\w.]+)".*?support_level=\d+\)', r"\1"),
        (r"\.\s+However, (the expression )?(R\.\w+)\(.*", r", in \2"),
        (r"\.\s+However, the LHS .*", ""),
        (r"(in source layout)[A-Z]*", r"\1"),
        (r"(but received) .*(; use MatchCast)", r"\1 none\2"),
        (r"(or a real number), not '\w+'", r"\1"),
        (r"(PrimExpr) .* (in function)", r"\1 \2"),
        (r"(LLVM module verification failed) with the following errors: \n", r"\1: "),
    )
]


def _one_addition() -> Any:
    import tvm

    x = tvm.relax.Var("x", tvm.relax.TensorType([2], "float32"))
    builder = tvm.relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(tvm.relax.op.add(x, x)))
    return builder.get()


class Tvm(Backend):
    name = "tvm"
    formats = tuple(FRONT_ENDS)
    targets = ("cpu", "cuda")
    input_sets = 4
    # TVM's default pipeline does not fuse on the CPU; its pipeline for the target does.
    levels = ("none", "default", "fused", "all")
    defaults: ClassVar[Mapping[str, Any]] = {
        "opt_level": -1,
        "kind": "llvm",
        "mtriple": "",
        "mcpu": "",
        "mattr": (),
        "mabi": "",
        "compile_only": False,
        "rpc": "",
        "layout": "",
        "disabled_passes": (),
        "pass_config": {},
        "threads": 1,
        "exec_mode": "bytecode",
        "schedule_seed": 0,
        "database": "",
        "tune_trials": 0,
        "dump": "",
    }
    paths = ("database", "dump")
    addresses = ("rpc",)
    unstored = ("dump", "tune_trials")
    varied: ClassVar = {
        "level": "",
        "disabled_passes": "",
        "layout": "ConvertLayout",
        "mcpu": "code for the host's CPU",
        "schedule_seed": "a sampled schedule",
    }
    lacks = ()
    quick_stage = "import"
    takes_dynamic = True
    recorded_share = 0.5
    pass_switch = "disabled_passes"
    reruns_passes = False
    missing_features = f"{Backend.missing_features}|{_MISSING_FEATURES}"
    install = "pip install 'neuri-fuzz[tvm]' (in a checkout: make install)"
    remedies: ClassVar = {
        "libcudart": "install CUDA 13, since TVM's wheel needs the system's libcudart.so.13",
        "nvcc": "put CUDA's nvcc on the PATH",
        "nvrtc": "pip install 'apache-tvm[cuda]'",
    }

    def unneeded(self) -> tuple[str, ...]:
        """Do without PyTorch where possible: it costs each process 2 s and 200 MB."""
        return () if FRONT_ENDS[self.spec.format].needs_torch else ("torch",)

    def load(self) -> str:
        # TVM reads this once, as the limit of its thread pool.
        threads = max(self.options["threads"], int(os.environ.get("TVM_NUM_THREADS", "1")))
        os.environ["TVM_NUM_THREADS"] = str(threads)
        if self.spec.target == "cuda":
            # TVM asks PyTorch whether there is a GPU. Asked the usual way, CUDA fails after a fork.
            os.environ.update(_ON_CUDA, PYTORCH_NVML_BASED_CUDA_CHECK="1")
        hidden = [name for name in self.unneeded() if name not in sys.modules]
        sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
        try:
            import tvm
            import tvm.relax.frontend.onnx
        finally:
            for name in hidden:
                del sys.modules[name]
        return str(tvm.__version__)

    def _build_script(self, level: str, **changes: Any) -> BuildScript:
        return BuildScript(self.options | changes, level, self.spec.target)

    @property
    def runs(self) -> bool:
        return self._build_script(self.level).runs

    def check_options(self) -> None:
        def traced() -> list[str]:
            plain = BuildScript(self.defaults, self.levels[-1], self.spec.target)
            passes: list[str] = []
            self._execute(plain, {"module": _one_addition()}, instruments.pass_trace(passes, {}))
            return passes

        validate(self._build_script(self.level), self.spec.target, traced)

    def vary(self, random: Random) -> dict[str, Any]:
        if self.spec.target != "cpu":
            return {}
        # The first level takes a third of the time, and shows every fault of the importer.
        if random.random() < 0.45:
            return {"level": self.levels[0]}
        options: dict[str, Any] = {
            "level": random.choice(self.levels[1:-1]),
            "disabled_passes": (random.choice(_FUSING_PASSES),),
            "layout": "NHWC",
        }
        if self.options["kind"] == "llvm" and self.runs:
            options |= {} if self.options["rpc"] else {"mcpu": "host"}
            options |= {"schedule_seed": random.randrange(1, 1 << 30)}
        return {name: value for name, value in options.items() if random.random() < 0.15}

    def passes(self, level: str) -> list[str]:
        added = {"default": _LOOP_PASSES, "fused": _FUSING_PASSES, "all": GRAPH_REWRITES}
        return list(added.get(level, ()))

    def _changes(self, module: Any, may_train: bool = False) -> dict[str, bool]:
        """Build the module, and return whether each pass that ran has changed it."""
        build, changed = self._build_script(self.level, tune_trials=0), dict[str, bool]()
        self._execute(build, {"module": module}, instruments.change_trace(changed), may_train)
        return changed

    def watched_passes(self) -> list[str]:
        return list(self._changes(_one_addition()))

    def fired(self, model: Any) -> list[str]:
        module, *_, may_train = FRONT_ENDS[self.spec.format].import_model(model, lambda stage: None)
        return [name for name, changed in self._changes(module, may_train).items() if changed]

    def inferred_types(self, model: Any) -> list[tuple[str | None, list[int | None] | None]]:
        module, *_ = FRONT_ENDS[self.spec.format].import_model(model, lambda stage: None)
        declared, found = module["main"].ret_ty, list[Any]()
        for each in getattr(declared, "fields", [declared]):
            # A shape or a number is no tensor, and a size may be a variable.
            sizes = getattr(getattr(each, "shape", None), "values", None)
            known = None if sizes is None else [getattr(size, "value", None) for size in sizes]
            found.append((None if sizes is None else str(each.dtype), known))
        return found

    def _execute(
        self, build: BuildScript, names: dict[str, Any], trace: Any, may_train: bool = False
    ) -> None:
        import tvm
        from tvm import relax

        names |= vars(schedules) | {"tvm": tvm, "relax": relax, "trace": trace}
        lines = build.build_lines(may_train, "" if trace is None else "[trace]")
        exec("\n".join([*build.target_lines(), *lines]), names)

    def _built(self, model: Any, level: str, enter: Callable[[str], None]) -> tuple[Any, Compiled]:
        """Return the virtual machine (None if it cannot run here) and a function to run it."""
        import tvm

        if self.spec.target == "cuda" and not tvm.cuda().exist:
            raise RuntimeError("TVM sees no CUDA device, or was built without CUDA")
        module, inputs, order, may_train = FRONT_ENDS[self.spec.format].import_model(model, enter)
        enter("compile")
        build, names, folder = self._build_script(level), {"module": module}, self.options["dump"]
        passes, modules = list[str](), {"relax": module}
        declared = module["main"].ret_ty
        types = getattr(declared, "fields", [declared])
        trace = instruments.pass_trace(passes, modules) if folder else None
        try:
            self._execute(build, names, trace, may_train)
        finally:
            if folder and "target" in names:
                instruments.dump(folder, passes, modules, names)
        if build.runs_here:
            exec("\n".join(build.load_lines()), names)
        elif not build.runs:
            # Make LLVM generate machine code, which nothing has asked for yet.
            instruments.sources(names["executable"].mod, "asm")
        machine: Any = names.get("machine")
        device = names["device"]

        def run(arrays: dict[str, Any]) -> list[Any]:
            given = [arrays[name] for name in inputs]
            if address := self.options["rpc"]:
                results = remote.run_on_server(address, names["executable"], given, types)
            else:
                result = machine["main"](*[tvm.runtime.tensor(x, device) for x in given])
                returned = result if isinstance(result, tvm.ir.Array) else [result]
                results = list(map(as_array, returned, types))
            return [results[at] for at in order] or results

        return machine, run

    def compile(self, model: Any, level: str, enter: Callable[[str], None]) -> Compiled:
        return self._built(model, level, enter)[1]

    def profile(self, model: Any, inputs: dict[str, Any], runs: int) -> list[list[Kernel]]:
        if (
            self.options["exec_mode"] != "bytecode"
            or self.spec.target != "cpu"
            or self.options["rpc"]
        ):
            return []
        machine, run = self._built(model, self.level, lambda stage: None)
        return instruments.timed_kernels(machine, lambda: run(inputs), runs)

    def has_operator(self, file_format: str, name: str) -> bool | None:
        for front_end in FRONT_ENDS.values():
            if check := front_end.operator_checks.get(file_format):
                return check(name)
        return None

    def script(self, operators: Collection[str]) -> Script:
        build = self._build_script(self.level, tune_trials=0)
        front_end = FRONT_ENDS[self.spec.format]
        lines = [*build.helper_lines(), *map(inspect.getsource, front_end.helpers)]
        lines += [*front_end.lines, *build.target_lines()]
        converted = '[y.numpy() if hasattr(y, "numpy") else np.array(y, np.int64) for y in results]'
        types, address = 'getattr(declared, "fields", [declared])', self.options["rpc"]
        if address or (build.runs and front_end.may_give_numbers(operators)):
            helpers: list[Any] = [as_array, remote.run_in_session] if address else [as_array]
            lines = [*map(inspect.getsource, helpers), *lines, 'declared = module["main"].ret_ty']
            converted = "results" if address else f"list(map(as_array, results, {types}))"
        lines += build.build_lines(front_end.may_train(operators))
        arrays = "map(inputs.get, names)" if front_end.reorders else "inputs.values()"
        call = 'machine["main"](*[tvm.runtime.tensor(x, device) for x in {}])'.format
        here = [
            *build.load_lines(),
            *self.first_run_lines(call("first.values()")),
            f"result = {call(arrays)}",
            "results = result if isinstance(result, tvm.ir.Array) else [result]",
        ]
        host, _, port = address.rpartition(":")
        server = f"{host!a}, {port}, session_timeout={remote.SESSION_SECONDS}"
        there = [
            f"session = tvm.rpc.connect({server})",
            f"results = run_in_session(session, executable, {arrays}, {types})",
        ]
        running = [
            *(there if address else here),
            *(["results = [results[at] for at in order]"] if front_end.reorders else []),
            f"return {converted}",
        ]
        compiling = [
            '[kernels.inspect_source("asm") for kernels in executable.mod.imports]',
            'print("It compiles, and is not run on this machine.")',
            "sys.exit()",
        ]
        return Script(self._imports(), "\n".join(lines + (running if build.runs else compiling)))

    def _imports(self) -> str:
        threads = self.options["threads"]
        variables = {"TVM_NUM_THREADS": str(threads)} if threads > 1 else {}
        variables |= _ON_CUDA if self.spec.target == "cuda" else {}
        lines = [f'os.environ["{name}"] = "{value}"' for name, value in variables.items()]
        if lines:
            lines.append("")
        lines += ["import tvm", "import tvm.rpc"] if self.options["rpc"] else ["import tvm"]
        lines += ["from tvm import relax", FRONT_ENDS[self.spec.format].import_line]
        return "\n".join(lines)

    def signal_of(self, error: Exception) -> int:
        return -1 if isinstance(error, remote.ProcessLost) else 0

    def origin(self, stack: Sequence[str]) -> str:
        """Prefer the frame of an ONNX converter to those of the functions that it called."""
        converters = [frame for frame in stack if _CONVERTER.match(frame)]
        return super().origin(converters or stack)

    def unsupported(self, stage: str, error: Exception) -> bool:
        if isinstance(error, NotImplementedError):
            return True
        if stage == "convert":
            return TfLite(self.spec).unsupported(stage, error)
        limits = _IMPORTER_LIMITS if stage == "import" else _CODEGEN_LIMITS
        return bool(limits.search(str(error)))

    def gist(self, message: str) -> str:
        if message.startswith("ConverterError"):
            return TfLite(self.spec).gist(message)
        for pattern, replacement in _VERBOSE:
            message = pattern.sub(replacement, message)
        return super().gist(message)


BACKEND = Tvm
