"""One GPU: two threads that read it, and the state that they publish."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from lastgood.faults.xids import XID_KINDS, classify
from lastgood.records.gpus import GpuReadings, GpuSample
from lastgood_daemon.gpu import nvml
from lastgood_daemon.gpu.health import allowing_for_containment, symptom_of, symptoms_between
from lastgood_daemon.gpu.poller import Poller
from lastgood_daemon.gpu.state import GpuState, QueryStatus, Symptom, Values, XidEvent

HISTORY_SECONDS = 600.0
MAX_SAMPLES = 1200
MAX_XIDS = 256
UNKNOWN_XID = 999  # NVML's own value for one that it cannot name
_XID_WAIT_SECONDS = 0.5

log = logging.getLogger(__name__)


class NvmlDevice:
    def __init__(self, index: int, driver: str, interval: float) -> None:
        self.index, self._driver = index, driver
        self._patience = max(5 * interval, 2.0)
        # Xids have their own thread because a driver that hangs on queries says why in an Xid.
        self._xid_poller = Poller(f"lastgood-xid{index}", self._read_xids, min(interval, 1.0))
        self.pollers = (Poller(f"lastgood-gpu{index}", self._sample, interval), self._xid_poller)
        self._handle: nvml.Handle = None
        self._event_set: nvml.Handle = None

        self._lock = threading.Lock()
        self._known: Values = {}  # the last good reading of each value, so that a failed query loses no baseline
        self._sampled_at = time.monotonic()
        self._readings = GpuReadings()
        self._samples: deque[GpuSample] = deque(maxlen=MAX_SAMPLES)
        self._queries: dict[str, QueryStatus] = {}
        self._running: dict[str, float] = {}
        self._losses: dict[str, str] = {}  # by query
        self._symptoms: dict[str, Symptom] = {}  # by text, so that a storm of one sort pushes out no other
        self._xids: deque[XidEvent] = deque(maxlen=MAX_XIDS)
        self._xid_counts: dict[str, int] = dict.fromkeys(XID_KINDS, 0)
        self._last_xids: dict[str, XidEvent] = {}

    def state(self) -> GpuState:
        with self._lock:
            now = time.monotonic()
            age = now - self._sampled_at
            stale = age > self._patience
            queries = dict(self._queries)
            for query, begun in self._running.items():
                if now - begun > self._patience:
                    queries[query] = "hung"
            return GpuState(
                index=self.index,
                uuid=self._known.get("uuid"),
                name=self._known.get("name"),
                driver=self._driver,
                mig_uuids=self._known.get("mig_uuids", ()),
                age=age,
                stale=stale,
                lost=next(iter(self._losses.values()), None),
                readings=GpuReadings() if stale else self._readings,
                queries=queries,
                symptoms=tuple(self._symptoms.values()),
                xid_counts=dict(self._xid_counts),
                last_xids=dict(self._last_xids),
            )

    def past(self) -> tuple[list[GpuSample], list[XidEvent]]:
        with self._lock:
            return list(self._samples), list(self._xids)

    def close(self) -> None:
        """Waits for the stopped pollers, however long that takes, and frees what they used."""
        for poller in self.pollers:
            poller.join()
        if self._event_set is not None:
            nvml.unsubscribe(self._event_set)

    def _sample(self) -> None:
        values: Values = {}
        if self._handle is None:
            self._ask("identity", self._identify)
        if self._handle is not None:
            for query, read in nvml.QUERIES.items():
                values |= self._ask(query, partial(read, self._handle))
        values.pop("mig_uuids", None)
        with self._lock:
            self._readings, self._sampled_at, now = GpuReadings(**values), time.monotonic(), time.time()
            self._samples.append(GpuSample(time=now, **values))
            while self._samples[0].time < now - HISTORY_SECONDS:
                self._samples.popleft()

    def _identify(self) -> Values:
        handle = nvml.handle_of(self.index)
        identity = nvml.identity(handle)
        self._handle = handle
        return identity

    def _read_xids(self) -> None:
        for _ in range(MAX_XIDS):
            code = self._ask("xid", self._next_xid).get("xid")
            if code is None:
                return
            event = XidEvent(time.time(), min(code, UNKNOWN_XID))
            kind, _meaning = classify(event.code)
            with self._lock:
                self._xids.append(event)
                self._xid_counts[kind] += 1
                self._last_xids[kind] = event
                if symptom := symptom_of(event):
                    self._note([symptom])

    def _next_xid(self) -> Values:
        if self._event_set is None:
            self._event_set = nvml.subscribe(nvml.handle_of(self.index))
        return {"xid": nvml.next_xid(self._event_set)}

    def _ask(self, query: str, read: Callable[[], Values]) -> Values:
        """Runs one query and notes how it went. Whatever it raises costs that query's values and no more."""
        with self._lock:
            self._running[query] = time.monotonic()
        status: QueryStatus
        try:
            values, status, loss = read(), "ok", None
        except Exception as error:
            values, status, loss = {}, "unsupported" if nvml.is_unsupported(error) else "error", nvml.loss_in(error)
            if status != self._queries.get(query):
                log.debug("GPU %d: the %s query failed: %r", self.index, query, error)
        with self._lock:
            del self._running[query]
            changes = symptoms_between(self._known, values, time.time())
        if changes:  # the Xid that explains one may still be queued, and a failure cannot be taken back
            self._xid_poller.wait(self._xid_poller.request(), time.monotonic() + _XID_WAIT_SECONDS)
        with self._lock:
            self._queries[query] = status
            self._note(allowing_for_containment(change, self._xids) for change in changes)
            self._known |= values
            if loss:
                self._losses[query] = loss
                self._note([Symptom(time.time(), True, loss)])
            else:
                self._losses.pop(query, None)
        return values

    def _note(self, symptoms: Iterable[Symptom]) -> None:
        self._symptoms |= {symptom.text: symptom for symptom in symptoms}
