"""torch.compile."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from random import Random
from typing import Any, ClassVar

from neuri.backends._pytorch import PyTorchBackend
from neuri.backends.base import Compiled, Script, scratch_folder
from neuri.backends.inductor import caches, fast_build, messages, patterns
from neuri.backends.inductor.preload import preload
from neuri.backends.inductor.settings import check_known, flatten
from neuri.errors import UsageError

# Inductor's optimisations in the order in which they act, and the settings that switch each off.
_SWITCHES: dict[str, dict[str, Any]] = {
    "constant folding": {"joint_graph_constant_folding": False},
    "pattern matcher": {"pattern_matcher": False},
    "layout optimisation": {"layout_optimization": False},
    "buffer reuse": {"inplace_buffers": False, "allow_buffer_reuse": False},
    "fusion": {"max_fusion_size": 1},
    "vectorisation": {"cpp.simdlen": 1},
}
# The options that are Inductor's own settings, with `__` for a dot.
_NAMED_SETTINGS: dict[str, Any] = {
    "cpp__simdlen": 0,
    "cpp_wrapper": False,
    "freezing": False,
    "layout_optimization": True,
    "max_autotune": False,
    "max_fusion_size": 64,
    "pattern_matcher": True,
}
# Inductor gives a loop to several threads only if each gets 512 elements, which few tests have.
_THREADED = {"cpp.min_chunk_size": 1}
# What a campaign draws, each with its share of the tests in percent. None loosens the numerics.
_VARIATIONS: tuple[tuple[float, dict[str, Any]], ...] = (
    (65, {}),
    (12, {"dynamic": True}),
    (8, {"threads": 2}),
    (3, {"cpp__simdlen": 1}),
    (3, {"freezing": True}),
    (1.5, {"max_fusion_size": 2}),
    (1, {"layout_optimization": False}),
    (1.5, {"pattern_matcher": False}),
    (0.2, {"cpp_wrapper": True}),
    (2, {"config": {"cpp.enable_tiling_heuristics": False}}),
    (1, {"config": {"cpp.enable_loop_tail_vec": False}}),
    (1, {"config": {"inplace_buffers": False}}),
    (0.8, {"config": {"allow_buffer_reuse": False}}),
)
_SWITCHED_OFF = "torch.compile ran the model eagerly; is it switched off?"
# The patterns that were applied since the last model was given.
_APPLIED: set[str] = set()


class Pt2(PyTorchBackend):
    name = "pt2"
    levels = ("eager", "aot_eager", "inductor")
    culprits: ClassVar = {"eager": "dynamo", "aot_eager": "aot_autograd", "inductor": "inductor"}
    pass_switch = "disabled_passes"
    defaults: ClassVar[Mapping[str, Any]] = {
        "disabled_passes": (),
        "dynamic": None,
        "threads": 1,
        "config": {},
        "fast_build": False,
        **_NAMED_SETTINGS,
    }
    varied: ClassVar = {
        "dynamic": "dynamic shapes",
        "threads": "several threads",
        "freezing": "freezing",
        "cpp_wrapper": "cpp_wrapper",
        "cpp__simdlen": "",
        "max_fusion_size": "",
        "layout_optimization": "",
        "pattern_matcher": "",
        "config": "",
    }
    remedies: ClassVar = {
        "C++ compiler": "install one (apt install g++), or name it in CXX",
        "Python.h": "install Python's headers (apt install python3-dev)",
    }
    dtype_names = messages.DTYPE_NAMES
    timeout = 180.0
    input_sets = 4
    nodes = 40
    takes_programs = True
    shortcut: ClassVar = {"fast_build": True}
    # A graph of 40 catalogue operators takes as long as five programs.
    recorded_share = 0.98
    decomposes = True

    def load(self) -> str:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        # SymPy reads this on import. A graph's indices overflow its default of 1,000.
        os.environ.setdefault("SYMPY_CACHE_SIZE", "20000")
        caches.use_scratch_folder()
        import torch._dynamo
        import torch._inductor.compile_fx  # noqa: F401

        caches.keep_headers()
        caches.remember_vector_checks()
        if self.level == "inductor" and self.spec.target == "cpu":
            preload()
        return super().load()

    @property
    def dynamic(self) -> bool | None:
        """The value for `torch.compile(dynamic=...)`."""
        return self.options["dynamic"]

    def _settings(self) -> dict[str, Any]:
        """Return Inductor's settings by dotted name, where the options change them."""
        settings = dict(_THREADED) if self.options["threads"] > 1 else {}
        for name, default in _NAMED_SETTINGS.items():
            if self.options[name] != default:
                settings[name.replace("__", ".")] = self.options[name]
        settings |= flatten(self.options["config"])
        for name in self.options[self.pass_switch]:
            # A single pattern is switched off with all the others.
            is_switch = name.startswith("inductor: ")
            settings |= _SWITCHES[
                name.removeprefix("inductor: ") if is_switch else "pattern matcher"
            ]
        return settings

    def check_options(self) -> None:
        if (threads := self.options["threads"]) < 1:
            raise UsageError(f"option threads of pt2 must be 1 or more, not {threads}")
        check_known(flatten(self.options["config"]))

    def vary(self, random: Random) -> dict[str, Any]:
        shares, variations = zip(*_VARIATIONS, strict=True)
        return dict(random.choices(variations, shares)[0])

    @contextmanager
    def _configured(self, keeps_caches: bool = False) -> Iterator[None]:
        """Use this back end's settings, threads and way of building, and then restore the old.

        A later call of a compiled function belongs in here too, or Dynamo may compile it again.
        """
        import torch

        settings = self._settings()
        with ExitStack() as stack:
            if (before := torch.get_num_threads()) != self.options["threads"]:
                stack.callback(torch.set_num_threads, before)
                torch.set_num_threads(self.options["threads"])
            if self._builds_fast(settings):
                stack.enter_context(fast_build.fast_build(keeps_caches))
            stack.enter_context(torch._dynamo.config.patch(suppress_errors=False))
            stack.enter_context(torch._inductor.config.patch(settings))
            stack.enter_context(patterns.recording(_APPLIED))
            yield

    def _builds_fast(self, settings: Mapping[str, Any]) -> bool:
        is_possible = self.spec.target == "cpu" and not settings.get("cpp_wrapper")
        return self.options["fast_build"] and is_possible and fast_build.is_available()

    def config_lines(self) -> list[str]:
        """The source lines that give a script this back end's threads and Inductor settings."""
        settings = self._settings().items()
        return [
            f"torch.set_num_threads({self.options['threads']})",
            *(f"torch._inductor.config.{name} = {value!r}" for name, value in settings),
        ]

    def script_environment(self) -> dict[str, str]:
        return caches.script_environment(scratch_folder())

    def passes(self, level: str) -> list[str]:
        return [f"inductor: {name}" for name in _SWITCHES] if level == "inductor" else []

    def watched_passes(self) -> list[str]:
        return patterns.registered() if self.level == "inductor" else []

    def fired(self, model: Any) -> list[str]:
        """Return the patterns of the last compile, which is that of a test that has just passed."""
        return sorted(_APPLIED.intersection(self.watched_passes()))

    def transform_lines(self, example: str) -> list[str]:
        dynamic = "" if self.dynamic is None else f", dynamic={self.dynamic}"
        return [
            f'compiled = torch.compile(model, backend="{self.level}", fullgraph=True{dynamic})',
            *([f"compiled(*{example})"] if self.spec.other_example else []),
        ]

    def script(self, operators: Collection[str]) -> Script:
        imports = "import torch._inductor.config" if self._settings() else ""
        run = super().script(operators).run.removeprefix("torch.set_num_threads(1)\n")
        return Script(imports, "\n".join([*self.config_lines(), run]))

    def transform(self, model: Any, example: Callable[[], Any], level: str) -> Any:
        import torch

        def witnessed(*arguments: Any) -> tuple[Any, bool]:
            return model(*arguments), torch.compiler.is_compiling()

        compiled = torch.compile(witnessed, backend=level, fullgraph=True, dynamic=self.dynamic)

        def call(*arguments: Any) -> Any:
            outputs, was_compiled = compiled(*arguments)
            if not was_compiled:
                raise RuntimeError(_SWITCHED_OFF)
            return outputs

        return call

    def _as_users_do(self, level: str, fn: Any) -> Any:
        """Compile a program's function, which may break the graph and be compiled again."""
        import torch

        if (compiled := torch.compile(fn, backend=level, dynamic=self.dynamic)) is fn:
            raise RuntimeError(_SWITCHED_OFF)
        return compiled

    def program_script(self) -> Script:
        backend = "" if self.level == self.levels[-1] else f', backend="{self.level}"'
        dynamic = "" if self.dynamic is None else f", dynamic={self.dynamic}"
        lines = [*self.config_lines(), f"compiled = torch.compile(fn{backend}{dynamic})"]
        return Script("import torch._inductor.config" if self._settings() else "", "\n".join(lines))

    def compile(self, model: Any, level: str, enter: Callable[[str], None]) -> Compiled:
        caches.forget_graphs()
        _APPLIED.clear()
        with self._configured(keeps_caches=model.calls > 1):
            if model.variant is not None:
                run = self.compile_program(model, partial(self._as_users_do, level))
            else:
                run = super().compile(model, level, enter)
                # Compiling happens in the first call, and for gradients in the first backward pass.
                run(model.example)

        def run_again(inputs: dict[str, Any]) -> list[Any]:
            with self._configured():
                return run(inputs)

        return run_again

    def origin(self, stack: Sequence[str]) -> str:
        """Give Inductor's generated files one name, since each is named by a model's hash."""
        return re.sub(r"^c[a-z2-7]{40,}\.py:.*", "generated code", super().origin(stack))

    def unsupported(self, stage: str, error: Exception) -> bool:
        return super().unsupported(stage, error) or messages.is_refusal(str(error))

    def gist(self, message: str) -> str:
        return messages.innermost(message)

    def former_gist(self, message: str) -> str:
        return messages.first_line(message)


BACKEND = Pt2
