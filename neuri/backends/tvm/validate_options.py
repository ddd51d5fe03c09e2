"""Refusing the options that TVM would silently ignore, or crash on."""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any

from neuri.backends.tvm.build_script import GRAPH_PASSES, LLVM, BuildScript
from neuri.backends.tvm.remote import ADDRESS
from neuri.errors import UsageError, unknown

_CHOICES = {"kind": ("llvm", "c"), "exec_mode": ("bytecode", "compiled")}
# By the start of the architecture's name. LLVM has no list to ask for.
_ABIS = {
    "riscv64": ("lp64", "lp64f", "lp64d", "lp64e"),
    "riscv32": ("ilp32", "ilp32f", "ilp32d", "ilp32e"),
    "loongarch64": ("lp64s", "lp64f", "lp64d"),
    "aarch64": ("aapcs", "aapcs-soft", "darwinpcs"),
    "arm": ("aapcs", "aapcs-linux", "aapcs16", "apcs-gnu"),
    "mips": ("o32", "n32", "n64"),
    "powerpc64": ("elfv1", "elfv2"),
}
_ARCH_SPELLINGS = {r"(arm|thumb)v\w+": "arm", "arm64": "aarch64", "i[456]86": "i386"}
# Features that are instructions, as opposed to hints for tuning.
_INSTRUCTIONS = re.compile(r"avx|amx|sse|fma|bmi|f16c|xop|gfni|sve|sme|dotprod|i8mm|fullfp16")


def _require(kind: str, name: Any, known: Iterable[Any]) -> None:
    if name not in (names := list(known)):
        raise unknown(kind, str(name), map(str, names))


def _validate_values(options: Any, device: str) -> None:
    for key, choices in _CHOICES.items():
        _require(f"{key} of tvm", options[key], choices)
    for key, least in (("threads", 1), ("tune_trials", 0), ("schedule_seed", 0)):
        if options[key] < least:
            raise UsageError(f"option {key} of tvm must be at least {least}")
    if not -1 <= options["opt_level"] <= 4:
        raise UsageError("option opt_level of tvm must be from 0 to 4")
    if options["layout"] and sorted(options["layout"]) != sorted("NCHW"):
        raise UsageError("option layout of tvm must be an order of N, C, H and W, such as NHWC")
    for key in ("mtriple", "mcpu", "mattr", "mabi"):
        if options[key] and options["kind"] != "llvm":
            raise UsageError(f"option {key} of tvm is for kind=llvm")
    for key in ("schedule_seed", "database"):
        if options[key] and (options["kind"], device) != ("llvm", "cpu"):
            raise UsageError(f"option {key} of tvm is for kind=llvm on the CPU")
    folder = options["database"]
    if options["tune_trials"] and not folder:
        raise UsageError("option tune_trials of tvm needs a folder in `options.database=`")
    records = os.path.join(folder, "database_tuning_record.json")
    if folder and not options["tune_trials"] and not os.path.isfile(records):
        raise UsageError(f"{folder} holds no MetaSchedule database; tune_trials makes one")


def _validate_rpc(options: Any, device: str) -> None:
    if not (found := ADDRESS.fullmatch(options["rpc"])) or not 0 < int(found[2]) < 1 << 16:
        raise UsageError(f"option rpc of tvm must be HOST:PORT, not {options['rpc']!r}")
    conflicts = {
        "compile_only": options["compile_only"],
        "mcpu=host": options["mcpu"] == "host",
        "`target=cuda`": device == "cuda",
    }
    for name in filter(conflicts.get, conflicts):
        raise UsageError(f"option rpc of tvm does not go with {name}")


def _validate_target(build: BuildScript) -> None:
    from tvm.target import Target, codegen

    options = build.options
    triple = options["mtriple"] or codegen.llvm_get_system_triple()
    arch = triple.partition("-")[0]
    arch = next((to for old, to in _ARCH_SPELLINGS.items() if re.fullmatch(old, arch)), arch)
    _require("architecture in mtriple", arch, map(str, codegen.llvm_get_targets()))

    def features(**keys: Any) -> set[str]:
        target = Target({"kind": "llvm", "mtriple": triple, **keys})
        return set(map(str, codegen.llvm_get_cpu_features(target)))

    cpus = map(str, codegen.llvm_get_cpu_archlist(Target({"kind": "llvm", "mtriple": triple})))
    host = codegen.llvm_get_system_cpu()
    cpu = host if options["mcpu"] == "host" else options["mcpu"]
    if cpu:
        _require(f"mcpu for {arch}", cpu, [*cpus, "host"])
    for feature in options["mattr"]:
        if feature[:1] not in ("+", "-") or feature[1:] not in features(mattr=[f"+{feature[1:]}"]):
            raise UsageError(f"mattr: {feature!r} is not + or - and a feature of {arch}")
    if options["mabi"]:
        abis = next((abis for start, abis in _ABIS.items() if arch.startswith(start)), ())
        _require(f"mabi for {arch}", options["mabi"], abis)
    if not build.runs_here and options["tune_trials"]:
        raise UsageError("option tune_trials of tvm needs code that this machine can run")
    if build.runs_here:
        wanted = features(mattr=list(options["mattr"]), **({"mcpu": cpu} if cpu else {}))
        if lacking := sorted(filter(_INSTRUCTIONS.match, wanted - features(mcpu=host))):
            raise UsageError(
                f"this machine lacks {', '.join(lacking[:4])}, and could not run the code; "
                "add `options.compile_only=true`"
            )


def validate(build: BuildScript, device: str, traced: Callable[[], Iterable[str]]) -> None:
    """Raise UsageError for a bad option. `traced` lists the passes of a fully optimised build."""
    import tvm

    options = build.options
    _validate_values(options, device)
    if options["rpc"]:
        _validate_rpc(options, device)
    if options["kind"] == "llvm":
        _validate_target(build)
    for key in build.pass_config:
        _require("key of pass_config", key, map(str, tvm.transform.PassContext.list_configs()))
    try:
        tvm.transform.PassContext(config=build.pass_config)
    except Exception as error:
        raise UsageError(f"pass_config: {str(error).strip().splitlines()[0]}") from error
    if others := [name for name in options["disabled_passes"] if name not in (*GRAPH_PASSES, LLVM)]:
        known = [*traced(), *GRAPH_PASSES, LLVM]
        for name in others:
            _require("pass of tvm", name, dict.fromkeys(known))
