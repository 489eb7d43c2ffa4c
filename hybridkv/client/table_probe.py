"""The table probe as seen from outside the engine. Each answer is a list, by data-parallel rank."""

from typing import Any

from hybridkv.client.engine import EngineClient
from hybridkv.client.rpc import call_probe
from hybridkv.probe.protocol import TABLES_ROUTE
from hybridkv.probe.tables.calls import GetLayout, Read, Start, Stop, TableCall, TraceUpdate
from hybridkv.probe.tables.records import Layout


class TableProbe:
    def __init__(self, engine: EngineClient, token: str) -> None:
        self._engine = engine
        self._token = token
        self._guest_mark: str | None = None
        self.layouts: list[Layout] = self._call(GetLayout(), Layout)

    def start(
        self,
        pool_blocks: int | None,
        *,
        poison: bool,
        abort_mark: str | None = None,
        guest_mark: str | None = None,
    ) -> list[int]:
        """Returns the number of blocks in play."""
        self._guest_mark = guest_mark
        return self._call(Start(pool_blocks, poison, abort_mark, guest_mark), int)

    def read(self, *, idle_batch: bool = False) -> list[TraceUpdate]:
        return self._call(Read(idle_batch, self._guest_mark), TraceUpdate)

    def stop(self) -> list[TraceUpdate]:
        return self._call(Stop(self._guest_mark), TraceUpdate)

    def _call(self, call: TableCall, answer_type: Any) -> list[Any]:
        return call_probe(self._engine, self._token, TABLES_ROUTE, call, answer_type)
