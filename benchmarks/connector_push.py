"""Time to first token over a slow link, with pull and with push.

    python benchmarks/connector_push.py [MODEL] [--tokens N] [--rounds N] [--out FILE.md]

P and D are on two hosts in network namespaces, each with half of the cores, and only their own
traffic crosses the link. Both pairs are up together and take turns.
"""

import argparse
import contextlib
import json
import os
import random
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from connector_report import publish, table

from hybridkv.client.engine import EngineClient
from hybridkv.client.handoff import hand_over
from hybridkv.launch import DEFAULT_MODEL, attach
from hybridkv.launch.namespaces import Link, two_hosts
from hybridkv.launch.planning.engine import program

PORTS = {"bundled": 8000, "bundled-push": 8001}
# The link's rate is set so that the state takes this long, as a share of the prefill.
SHARES = (0.4, 0.75, 1.5)
CHUNK = 256
# The link is software: each frame costs P's core a timer, and the work of both network stacks.
MTUS = (9000, 1500)


class Timing(NamedTuple):
    first_token: float
    after_prefill: float
    """From P's reply on. The prefill's own time, which varies most, is not in it."""
    bytes_sent: int


class TimedPrefill(EngineClient):
    replied = 0.0

    def prefill(self, tokens: Sequence[int], **fields: Any) -> dict[str, Any] | None:
        reply = super().prefill(tokens, **fields)
        self.replied = time.perf_counter()
        return reply


class Contender:
    def __init__(self, link: Link, connector: str) -> None:
        urls = [host.forward(PORTS[connector]) for host in (link.prefill, link.decode)]
        deployment = attach(*urls, connector=connector, http_only=True)
        self._link = link
        self._prefill = TimedPrefill(deployment, "prefill")
        self._decode = EngineClient(deployment, "decode")

    def first_token(self, tokens: list[int]) -> Timing:
        """Seconds from the router's point of view, and the bytes that P put on the link."""
        fields = {"request_id": secrets.token_hex(16), "cache_salt": secrets.token_hex(8)}
        sent, started = self._link.bytes_sent(self._link.prefill), time.perf_counter()
        hand_over(
            self._prefill,
            tokens,
            fields,
            lambda ticket: self._decode.complete(tokens, kv_transfer_params=ticket, **fields),
        )
        ended = time.perf_counter()
        sent = self._link.bytes_sent(self._link.prefill) - sent
        return Timing(ended - started, ended - self._prefill.replied, sent)

    def loads(self) -> float:
        lines = self._decode.get("/metrics").decode().splitlines()
        return next(float(it.split()[-1]) for it in lines if "hybridkv_load_seconds_count{" in it)


def start_engines(link: Link, model: str, tokens: int, logs: Path) -> None:
    """They end with the hosts."""
    flags = ("--max-model-len", str(tokens + 64), "--max-num-batched-tokens", str(CHUNK))
    # D spins while it waits, which on real hosts would not slow P.
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
    halves = {"prefill": cores[::2], "decode": cores[1::2] or cores}
    sides = [
        subprocess.Popen(
            [
                *(*host.prefix, "taskset", "--cpu-list", ",".join(halves[role])),
                *(program("hybridkv"), "serve", model, "--connector", connector),
                *("--role", role, "--host", host.ipv4, "--port", str(port), "--json"),
                *("--out", str(logs / f"{connector}-{role}"), "--", *flags),
            ],
            stdout=subprocess.PIPE,
        )
        for connector, port in PORTS.items()
        for role, host in (("prefill", link.prefill), ("decode", link.decode))
    ]
    for side in sides:
        assert side.stdout and json.loads(side.stdout.readline())["urls"]


def measure(link: Link, pull: Contender, push: Contender, tokens: int, rounds: int) -> list[list]:
    chance = random.Random(0)

    def run(contender: Contender, rate: float | None, mtu: int = MTUS[0]) -> Timing:
        link.set_mtu(mtu)
        link.limit(rate)
        result = contender.first_token([chance.randrange(8, 200) for _ in range(tokens)])
        mode = "push" if contender is push else "pull"
        print(f"{mode} at {rate or 'unlimited'} Mbit/s: {result[0]:.3f} s", file=sys.stderr)
        return result

    # The first request also teaches the client that P pushes.
    for contender in (pull, push):
        run(contender, None)
    seconds, _, size = min(run(pull, None) for _ in range(3))
    rates = [round(8e-6 * size / (share * seconds)) for share in SHARES]
    links = [(None, MTUS[0]), *((rate, mtu) for mtu in MTUS for rate in rates)]
    before = push.loads(), pull.loads()
    results = [[(run(pull, *it), run(push, *it)) for it in links] for _ in range(rounds)]
    time.sleep(0.5)  # For the last load to be counted.
    assert (push.loads(), pull.loads()) == tuple(it + rounds * len(links) for it in before)

    def compared(index: int, field: str) -> list[str]:
        def median(rate: int, side: int) -> float:
            return statistics.median(getattr(it[rate][side], field) for it in results)

        pulled, pushed = median(index, 0), median(index, 1)
        transfer = pulled - median(0, 0)
        hidden = [f"{1000 * transfer:.0f}", f"{(pulled - pushed) / transfer:.0%}"] if index else []
        return [f"{1000 * pulled:.0f}", f"{1000 * pushed:.0f}", *(hidden or ["", ""])]

    rows = []
    for index, (rate, mtu) in enumerate(links):
        sizes = [sum(it[index][side].bytes_sent for it in results) for side in (0, 1)]
        *tails, _, hidden = compared(index, "after_prefill")
        rows.append(
            [
                f"{rate:g}" if rate else "no limit",
                str(mtu),
                *compared(index, "first_token"),
                *(*tails, hidden, f"{sizes[1] / sizes[0]:.3f}"),
            ]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        link = stack.enter_context(two_hosts())
        link.set_mtu(max(MTUS))
        start_engines(link, options.model, options.tokens, logs)
        pull, push = (Contender(link, connector) for connector in PORTS)
        rows = measure(link, pull, push, options.tokens, options.rounds)
    columns = ["Link, Mbit/s", "MTU", "Pull, ms", "Push, ms", "Transfer, ms", "Hidden"]
    columns += ["After P's reply: pull, ms", "Push, ms", "Hidden there"]
    publish(
        options.out,
        f"Push against pull on {options.model}",
        f"Time to first token for {options.tokens:,} tokens in chunks of {CHUNK}, one request at a "
        f"time, TP 1, with the digest. Medians of {options.rounds} rounds. The transfer's time is "
        "what the limit adds to pull; hidden is the share of it that push takes off again. "
        "The time after P's reply leaves out the prefill, and so any slowing of it by the writes.",
        table([*columns, "Bytes on the link, push / pull"], rows),
        link="TCP between two network namespaces that have half of the cores each",
    )


if __name__ == "__main__":
    main()
