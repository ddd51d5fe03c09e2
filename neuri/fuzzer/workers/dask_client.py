"""Workers on a Dask cluster, one for each thread that a Dask worker offers."""

import asyncio
import contextlib
import logging
import threading
import uuid
from collections.abc import Callable, Coroutine
from functools import partial
from itertools import count
from platform import python_version
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from neuri.errors import UsageError
from neuri.execution.sandbox.shared_state import pack
from neuri.fuzzer.workers.protocol import ALIVE, END, LEASE, Message, WorkerConfig, WorkerId, build

_CONNECT_TIMEOUT, _POLL_INTERVAL, _SHUTDOWN_GRACE = 10.0, 0.5, 5.0


def _relay() -> Callable[..., Any]:
    """Return a caller of `dask_relay`. It is sent as code, so it can report a missing neuri."""

    def neuri(name: str, *arguments: Any) -> Any:
        try:
            from neuri.fuzzer.workers import dask_relay
        except ImportError as error:
            return f"it has no neuri, or another release of it ({error})"
        return getattr(dask_relay, name)(*arguments)

    return neuri


def _other_python(versions: dict[str, Any]) -> str:
    """Say if a process has another Python than this one. The relay's code would crash it."""
    theirs, ours = (
        ".".join(v.split(".")[:2]) for v in (versions["host"]["python"], python_version())
    )
    return "" if theirs == ours else f"it has Python {theirs}, and the supervisor has {ours}"


class _RemoteWorker(NamedTuple):
    address: str
    tasks: asyncio.Queue[bytes]
    runner: asyncio.Task[str]


class DaskTransport:
    """A Transport over Dask. Its client and all `async` methods run in a thread of their own."""

    def __init__(self, config: WorkerConfig, address: str, max_workers: int | None) -> None:
        self._config, self._address, self._max_workers = pack(config), address, max_workers
        self._campaign, self._numbers, self._relay = uuid.uuid4().hex, count(), _relay()
        self._inbox = SimpleQueue[Message | UsageError]()
        self._workers: dict[WorkerId, _RemoteWorker] = {}
        # Dask workers, by address.
        self._refused: set[str] = set()
        self._names: dict[str, str] = {}
        self._versions: dict[str, Any] = {}
        self._asking_versions = asyncio.Lock()
        self._background_tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        try:
            asyncio.run_coroutine_threadsafe(self._connect(), self._loop).result()
        except UsageError:
            self._loop.call_soon_threadsafe(self._loop.stop)
            raise

    async def _connect(self) -> None:
        try:
            from distributed import Client
        except ImportError as error:
            raise UsageError("`cluster=` needs Dask: pip install 'neuri-fuzz[cluster]'") from error
        # Dask logs a traceback for each lost connection, which is routine here. A level would
        # not silence it, since its inner loggers have levels of their own.
        for logger in map(logging.getLogger, ("distributed", "tornado")):
            logger.handlers, logger.propagate = [logging.NullHandler()], False
        try:
            self._client = await Client(
                self._address, timeout=_CONNECT_TIMEOUT, asynchronous=True, set_as_default=False
            )
        except Exception as error:
            raise UsageError(
                f"cannot reach a Dask scheduler at {self._address}: {error}"
            ) from error
        if problem := _other_python((await self._client.get_versions())["scheduler"]):
            await self._client.close()
            raise UsageError(f"the Dask scheduler at {self._address} cannot be used: {problem}")
        self._spawn(self._watch())

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._background_tasks.add(background_task := self._loop.create_task(coroutine))
        background_task.add_done_callback(self._background_tasks.discard)

    async def _watch(self) -> None:
        last_heartbeat = self._loop.time()
        while True:
            try:
                threads = await asyncio.wait_for(self._client.nthreads(), LEASE)
            except Exception:
                return self._inbox.put(UsageError(f"lost the Dask scheduler at {self._address}"))
            self._sync_workers(threads)
            if self._loop.time() - last_heartbeat > LEASE / 5:
                last_heartbeat = self._loop.time()
                self._spawn(self._tell(ALIVE))
            await asyncio.sleep(_POLL_INTERVAL)

    def _sync_workers(self, threads: dict[str, int]) -> None:
        """Drop the workers of machines that have left, and start one on each free thread."""
        self._refused &= threads.keys()
        free = {address: n for address, n in threads.items() if address not in self._refused}
        for remote in self._workers.values():
            if remote.address in free:
                free[remote.address] -= 1
            else:
                remote.runner.cancel()
        for address in (address for address, number in free.items() for _ in range(number)):
            if len(self._workers) != self._max_workers:
                worker, tasks = WorkerId(address, next(self._numbers)), asyncio.Queue[bytes]()
                runner = self._loop.create_task(self._run_worker(worker, tasks))
                self._workers[worker] = _RemoteWorker(address, tasks, runner)
                runner.add_done_callback(partial(self._remove_worker, worker))

    async def _call(self, worker: WorkerId, name: str, *arguments: Any) -> bytes | str:
        """Call the relay, pinned to the worker's machine so that Dask cannot retry elsewhere."""
        given = name, self._campaign, worker.number, *arguments
        key = f"neuri-{uuid.uuid4().hex}"
        future = self._client.submit(self._relay, *given, key=key, workers=[worker.machine])
        try:
            answer: bytes | str = await future
            return answer
        finally:
            future.release()

    async def _run_worker(self, worker: WorkerId, tasks: asyncio.Queue[bytes]) -> str:
        """Start a worker and pass it tasks until it ends. Return why it ended."""
        address = worker.machine
        async with self._asking_versions:
            if address not in self._versions:
                self._versions |= (await self._client.get_versions())["workers"]
        if problem := _other_python(self._versions[address]):
            self._refused.add(address)
            return problem
        names = await self._client.run(lambda dask_worker: dask_worker.name, workers=[address])
        self._names[address] = str(names[address])
        answer = await self._call(worker, "start", build(), self._config)
        if isinstance(answer, str):
            self._refused.add(address)
        while isinstance(answer, bytes):
            self._inbox.put(Message(worker, answer))
            answer = await self._call(worker, "ask", await tasks.get())
        return answer

    def _remove_worker(self, worker: WorkerId, runner: asyncio.Task[str]) -> None:
        del self._workers[worker]
        has_left = runner.cancelled() or runner.exception()
        self._inbox.put(Message(worker, None, "" if has_left else runner.result()))

    async def _tell(self, message: bytes, addresses: list[str] | None = None) -> None:
        addresses = addresses or list({remote.address for remote in self._workers.values()})
        with contextlib.suppress(Exception):
            call = self._client.run(
                self._relay, "tell", self._campaign, message, workers=addresses, on_error="ignore"
            )
            await asyncio.wait_for(call, _SHUTDOWN_GRACE)

    def name(self, worker: WorkerId) -> str:
        name = self._names.get(worker.machine, worker.machine)
        return f"the worker {name}" + ("" if name == worker.machine else f" at {worker.machine}")

    def is_empty(self) -> bool:
        return not self._workers

    def send(self, worker: WorkerId, task: bytes) -> None:
        if remote := self._workers.get(worker):
            self._loop.call_soon_threadsafe(remote.tasks.put_nowait, task)

    def broadcast(self, message: bytes) -> None:
        self._loop.call_soon_threadsafe(self._spawn, self._tell(message))

    def receive(self, timeout: float) -> list[Message]:
        found: list[Message] = []
        with contextlib.suppress(Empty):
            while True:
                if isinstance(item := self._inbox.get(not found, timeout), UsageError):
                    if not found:
                        raise item
                    self._inbox.put(item)
                    break
                found.append(item)
        return found

    def refuse(self, worker: WorkerId) -> None:
        self._loop.call_soon_threadsafe(lambda: self._refused.add(worker.machine))
        self._loop.call_soon_threadsafe(self._spawn, self._tell(END, [worker.machine]))

    async def _shut_down(self) -> None:
        for background_task in self._background_tasks:
            background_task.cancel()
        await self._tell(END)
        for remote in self._workers.values():
            remote.runner.cancel()
        await self._client.close()

    def close(self) -> None:
        with contextlib.suppress(Exception):
            future = asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop)
            future.result(2 * _SHUTDOWN_GRACE)
        self._loop.call_soon_threadsafe(self._loop.stop)
