"""What happened since vLLM last asked. Every value is a list, so that tallies merge by joining."""

from collections.abc import Sequence
from typing import Any

from hybridkv.connector.control.metadata import LoadReport
from hybridkv.connector.failures import Cause


class Tally:
    def __init__(self) -> None:
        self._data: dict[str, list[Any]] = {}

    def _add(self, name: str, value: Any) -> None:
        self._data.setdefault(name, []).append(value)

    def count(self, name: str) -> None:
        self._add(name, 1)

    def leases_held(self, count: int) -> None:
        self._add("leases_held", count)

    def failed(self, cause: Cause) -> None:
        self._add("failures", cause.value)

    def loaded(self, ranks: Sequence[LoadReport]) -> None:
        self._add("bytes", sum(rank.num_bytes for rank in ranks))
        self._add("descriptors", sum(rank.num_descriptors for rank in ranks))
        self._add("load_seconds", max(rank.seconds for rank in ranks))
        self._add("digest_seconds", max(rank.digest_seconds for rank in ranks))

    def take(self) -> dict[str, list[Any]]:
        data, self._data = self._data, {}
        return data
