"""Agents on the workers of a Dask cluster, one for each thread that a worker offers."""

import asyncio
import contextlib
import logging
import threading
import uuid
from collections.abc import Callable, Coroutine
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from neuri.errors import UsageError
from neuri.execution.sandbox.shared_state import pack
from neuri.fuzzer.workers.protocol import ALIVE, END, LEASE, Message, WorkerConfig, WorkerId, build

_CONNECTING, _ROLL_CALL_EVERY, _PARTING = 10.0, 0.5, 5.0


def _relay() -> Callable[..., Any]:
    """A local function is sent as code, so it can say that a worker has no neuri."""

    def neuri(name: str, *arguments: Any) -> Any:
        try:
            from neuri.fuzzer.workers import dask_relay
        except ImportError as error:
            return f"it has no neuri, or another release of it ({error})"
        return getattr(dask_relay, name)(*arguments)

    return neuri


class _WorkerTask(NamedTuple):
    address: str
    jobs: asyncio.Queue[bytes]
    task: asyncio.Task[str]


class DaskTransport:
    """Dask's client lives in a thread of its own, as does all that is `async` here."""

    def __init__(self, kit: WorkerConfig, address: str, most_seats: int | None) -> None:
        self._kit, self._address, self._most_seats = pack(kit), address, most_seats
        self._campaign, self._numbers, self._relay = uuid.uuid4().hex, count(), _relay()
        self._heard = SimpleQueue[Message | UsageError]()
        self._places: dict[WorkerId, _WorkerTask] = {}
        # By address.
        self._refused: set[str] = set()
        self._names: dict[str, str] = {}
        self._errands: set[asyncio.Task[None]] = set()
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
            raise UsageError(
                "fuzz.cluster needs Dask: pip install 'neuri-fuzz[cluster]'"
            ) from error
        # It logs a traceback for each lost connection, which is routine here.
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        try:
            self._client = await Client(
                self._address, timeout=_CONNECTING, asynchronous=True, set_as_default=False
            )
        except Exception as error:
            raise UsageError(
                f"cannot reach a Dask scheduler at {self._address}: {error}"
            ) from error
        self._spawn(self._watch())

    def _spawn(self, errand: Coroutine[Any, Any, None]) -> None:
        self._errands.add(task := self._loop.create_task(errand))
        task.add_done_callback(self._errands.discard)

    async def _watch(self) -> None:
        beaten = self._loop.time()
        while True:
            try:
                threads = await asyncio.wait_for(self._client.nthreads(), LEASE)
            except Exception:
                return self._heard.put(UsageError(f"lost the Dask scheduler at {self._address}"))
            self._reseat(threads)
            if self._loop.time() - beaten > LEASE / 5:
                beaten = self._loop.time()
                self._spawn(self._tell(ALIVE))
            await asyncio.sleep(_ROLL_CALL_EVERY)

    def _reseat(self, threads: dict[str, int]) -> None:
        self._refused &= threads.keys()
        free = {address: n for address, n in threads.items() if address not in self._refused}
        for place in self._places.values():
            if place.address in free:
                free[place.address] -= 1
            else:
                place.task.cancel()
        for address in (address for address, number in free.items() for _ in range(number)):
            if len(self._places) != self._most_seats:
                worker, jobs = WorkerId(address, next(self._numbers)), asyncio.Queue[bytes]()
                task = self._loop.create_task(self._attend(worker, jobs))
                self._places[worker] = _WorkerTask(address, jobs, task)
                task.add_done_callback(partial(self._vacate, worker))

    async def _call(self, worker: WorkerId, name: str, *arguments: Any) -> bytes | str:
        """Dask would run the task of a dead worker elsewhere, so it is tied to this one."""
        given = name, self._campaign, worker.number, *arguments
        key = f"neuri-{uuid.uuid4().hex}"
        future = self._client.submit(self._relay, *given, key=key, workers=[worker.machine])
        try:
            answer: bytes | str = await future
            return answer
        finally:
            future.release()

    async def _attend(self, worker: WorkerId, jobs: asyncio.Queue[bytes]) -> str:
        """For the life of one agent. Return why that ended."""
        address = worker.machine
        names = await self._client.run(lambda dask_worker: dask_worker.name, workers=[address])
        self._names[address] = str(names[address])
        answer = await self._call(worker, "start", build(), self._kit)
        if isinstance(answer, str):
            self._refused.add(address)
        while isinstance(answer, bytes):
            self._heard.put(Message(worker, answer))
            answer = await self._call(worker, "ask", await jobs.get())
        return answer

    def _vacate(self, worker: WorkerId, task: asyncio.Task[str]) -> None:
        del self._places[worker]
        has_left = task.cancelled() or task.exception()
        self._heard.put(Message(worker, None, "" if has_left else task.result()))

    async def _tell(self, message: bytes, addresses: list[str] | None = None) -> None:
        addresses = addresses or list({place.address for place in self._places.values()})
        with contextlib.suppress(Exception):
            call = self._client.run(
                self._relay, "tell", self._campaign, message, workers=addresses, on_error="ignore"
            )
            await asyncio.wait_for(call, _PARTING)

    def name(self, worker: WorkerId) -> str:
        name = self._names.get(worker.machine, worker.machine)
        return f"the worker {name}" + f" at {worker.machine}" * (name != worker.machine)

    def is_empty(self) -> bool:
        return not self._places

    def send(self, worker: WorkerId, job: bytes) -> None:
        if place := self._places.get(worker):
            self._loop.call_soon_threadsafe(place.jobs.put_nowait, job)

    def tell(self, message: bytes) -> None:
        self._loop.call_soon_threadsafe(self._spawn, self._tell(message))

    def heard(self, timeout: float) -> list[Message]:
        found: list[Message] = []
        with contextlib.suppress(Empty):
            while True:
                if isinstance(item := self._heard.get(not found, timeout), UsageError):
                    if not found:
                        raise item
                    self._heard.put(item)
                    break
                found.append(item)
        return found

    def refuse(self, worker: WorkerId) -> None:
        self._loop.call_soon_threadsafe(lambda: self._refused.add(worker.machine))
        self._loop.call_soon_threadsafe(self._spawn, self._tell(END, [worker.machine]))

    async def _part(self) -> None:
        for errand in self._errands:
            errand.cancel()
        await self._tell(END)
        for place in self._places.values():
            place.task.cancel()
        await self._client.close()

    def close(self) -> None:
        with contextlib.suppress(Exception):
            asyncio.run_coroutine_threadsafe(self._part(), self._loop).result(2 * _PARTING)
        self._loop.call_soon_threadsafe(self._loop.stop)
