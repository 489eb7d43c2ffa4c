"""What each further engine costs: one decode rank against many prefill engines, and the probe.

The connector's halves are the real ones, driven by the tests' stand-ins for vLLM's workers.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil
from connector_report import publish, table

from hybridkv.client.engine import EngineClient
from hybridkv.launch import PairConfig, launch_pair, plan_pair
from hybridkv.probe.protocol import ROUTE
from hybridkv_checks import Workload, verify_transfer

sys.path.append(str(Path(__file__).parents[1]))

_REQUESTS, _TOKENS = 20, 500


def serve_prefills(pipe: Any, count: int) -> None:
    """Each has its own NIXL agent and side channel. They share a process to save memory."""
    from tests.connector.caches import Shape
    from tests.connector.workers import Prefill

    with ExitStack() as stack:
        pipe.send([Prefill(stack, Shape(), lease_seconds=3600).ticket for _ in range(count)])
        pipe.recv()


def peers(most: int) -> str:
    from tests.connector.caches import Shape
    from tests.connector.workers import Decode

    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve_prefills, args=(theirs, most), daemon=True).start()
    theirs.close()
    tickets, process, rows = ours.recv(), psutil.Process(), []
    with ExitStack() as stack:
        decode = Decode(stack, Shape())

        def milliseconds(ticket: Any) -> float:
            report = decode.load(ticket)
            assert report.failure is None, report.failure
            return float(1000 * report.seconds)

        known = 0
        for count in sorted({1, most // 10, most // 2, most} - {0}):
            first = statistics.median(map(milliseconds, tickets[known:count]))
            later = statistics.median(milliseconds(tickets[n % count]) for n in range(200))
            known = count
            rows.append(
                [
                    f"{count}",
                    f"{first:.1f}",
                    f"{later:.2f}",
                    f"{process.num_fds()}",
                    f"{process.num_threads()}",
                    f"{process.memory_info().rss / 2**20:.0f}",
                ]
            )
    ours.send(None)
    columns = ["Prefill engines", "First load, ms", "Later load, ms", "Open files", "Threads"]
    return table([*columns, "Resident, MiB"], rows)


def probe_traffic() -> str:
    counts: Counter[str] = Counter()
    post = EngineClient.post

    def counting(self: EngineClient, path: str, body: bytes, *more: Any) -> bytes:
        reply = post(self, path, body, *more)
        counts["calls" if path == ROUTE else "requests"] += 1
        if path == ROUTE:
            counts["bytes"] += len(body) + len(reply)
        return reply

    EngineClient.post = counting  # type: ignore[method-assign, assignment]
    plan = plan_pair(PairConfig(device="cpu", probe=True, router=False))
    with tempfile.TemporaryDirectory() as logs, launch_pair(plan, logs) as pair:
        workload = Workload(lengths=[_TOKENS], requests=_REQUESTS)
        verify_transfer(pair, Workload(lengths=[_TOKENS]))
        counts.clear()
        started = time.monotonic()
        report = verify_transfer(pair, workload)
        seconds = time.monotonic() - started
    assert report.verdict == "pass", report.summary
    row = [counts["requests"], counts["calls"], counts["bytes"], report.evidence["bytes_compared"]]
    return table(
        ["Requests to engines", "Probe calls", "Probe bytes", "Bytes compared", "Seconds"],
        [[*(f"{value / _REQUESTS:,.0f}" for value in row), f"{seconds / _REQUESTS:.2f}"]],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefills", type=int, default=100)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    os.environ.update(UCX_TLS="self,tcp", UCX_NET_DEVICES="lo")
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    publish(
        arguments.out,
        "The cost of many engines",
        "One rank of D loads 100 tokens of a small made-up cache from each prefill engine, over "
        "TCP, with no model. Times are medians, and the first load includes the handshake. The "
        "other figures are of D's process.",
        peers(arguments.prefills),
        f"For each prompt of {_TOKENS} tokens that `verify-transfer` sends over a route, on "
        f"`toy:nemotron-h`, as the mean of {_REQUESTS}:",
        probe_traffic(),
    )


if __name__ == "__main__":
    main()
