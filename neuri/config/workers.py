"""Turning the keys that say where tests run into a sandbox or a worker pool's settings."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from neuri.backends.base import BackendSpec
from neuri.backends.plug_in_files import with_files_beside_it
from neuri.backends.registry import create
from neuri.backends.specs import with_eager
from neuri.config.schema import Config
from neuri.config.settings import duration, listed, positive
from neuri.errors import UsageError
from neuri.execution.sandbox.client import MEMORY, Sandbox
from neuri.fuzzer.workers.pool import Cluster, PoolConfig
from neuri.generators.patches import locate
from neuri.util.safe_read import read_bytes

# A user's model may be far larger than a generated one, and take so many times as long.
TIMEOUT_FACTOR = 3
# Each worker has a CUDA context of its own, and they take turns on the device.
_WORKERS_PER_GPU = 2
# The GiB by which a child may grow among several back ends, of which some allocate without end.
_MEMORY_AMONG_SEVERAL = 2.5


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return count or 1


def _gpus() -> tuple[str, ...]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return tuple(filter(None, visible.split(",")))
    if not shutil.which("nvidia-smi"):
        return ()
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    # Of a GPU that is partitioned, only the parts can be used.
    return tuple(re.findall(r"UUID: (MIG-[^)]+)", listing) or re.findall(r"UUID: ([^)]+)", listing))


def timeout_of(config: Config, specs: Sequence[BackendSpec], factor: float = 1.0) -> float:
    given = positive("`test_timeout=`", config.fuzz.test_timeout)
    return float(given or factor * sum(create(spec).timeout for spec in with_eager(specs)))


def _memory(config: Config, usual: float = MEMORY) -> float:
    return float(positive("`max_memory=`", config.fuzz.max_memory) or usual)


def sandbox_for(
    config: Config, specs: Sequence[BackendSpec], timeout_factor: float = TIMEOUT_FACTOR
) -> Sandbox:
    timeout = timeout_of(config, specs, timeout_factor)
    return Sandbox(specs, timeout, ["neuri.execution.executor"], _memory(config))


def _cluster(config: Config, specs: Sequence[BackendSpec]) -> Cluster | None:
    if (address := config.fuzz.cluster) is None:
        return None
    # With no host, Dask would look for one by way of a public address.
    if not re.fullmatch(r"((tcp|tls)://)?([\w.-]+|\[[\da-fA-F:.]+\]):\d{1,5}", address):
        raise UsageError(f"`cluster=` must be of the form tcp://HOST:PORT, not {address!r}")
    paths = {str(name): locate(str(name)) for name in listed(config.mgen.patch_requires)}
    for plug_in in (spec.type for spec in specs if spec.type.endswith(".py")):
        paths |= {file: file for file in with_files_beside_it(plug_in)}
    files = {name: read_bytes(Path(path)) for name, path in paths.items()}
    return Cluster(address, duration("`cluster_wait=`", config.fuzz.cluster_wait), files)


def pool_config(
    config: Config, specs: Sequence[BackendSpec], has_several: bool = False
) -> PoolConfig:
    cluster, jobs = _cluster(config, specs), positive("`jobs=`", config.fuzz.jobs)
    gpus = _gpus() if not cluster and any(spec.target == "cuda" for spec in specs) else ()
    usual = min(cores(), _WORKERS_PER_GPU * len(gpus) or cores())
    memory = _memory(config, _MEMORY_AMONG_SEVERAL if has_several else MEMORY)
    return PoolConfig(jobs if cluster else jobs or usual, memory, cluster, gpus)
