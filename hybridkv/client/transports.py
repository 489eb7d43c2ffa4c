"""Which transports carried the state, read from the protocol tables that UCX prints.

UCX prints a table when it first chooses how to do an operation with a peer:

    [TIME] [HOST:PID :THREAD]   | AGENT intra-node cfg#1                                   |
    [TIME] [HOST:PID :THREAD]   | remote memory read by ucp_get*(multi) into host memory   |
    [TIME] [HOST:PID :THREAD]   | 0..inf | zero-copy | cma/memory                          |
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from hybridkv.client.deployment import Deployment

UNKNOWN = "unknown"
PRINT_TABLES = {"UCX_PROTO_INFO": "*remote memory*"}

_ROW = re.compile(r"\[[\d.]+\] \[(?P<thread>[^\]]+)\] +\|(?P<cells>.*)\|")
_PEER = re.compile(r"(\S+) +cfg#\d+")
# UCX plans a plain write for every peer that it meets. NIXL's own have the flag "multi".
_MOVES_STATE = re.compile(r"remote memory (read by|write by \S*\(multi)")
_SIZES = re.compile(r"\w+(\.\.\w+)?")
_LANE = re.compile(r"\b[a-z]\w*/[\w:.-]+")


def transport_of(deployment: Deployment) -> str:
    """Such as "tcp/lo", for all that the engines have moved since their start.

    It is unknown for engines whose logs we lack, and for a connector that does not use UCX.
    """
    found: set[str] = set()
    for name in deployment.names():
        if path := deployment.endpoints[name].log:
            with suppress(OSError), path.open(errors="replace") as log:
                found.update(chosen_in(log))
    return " + ".join(sorted(found)) or UNKNOWN


def chosen_in(lines: Iterable[str]) -> Iterator[str]:
    """Each transport/device in a table of reads or writes. Threads' tables may interleave."""
    is_remote: dict[str, bool] = {}
    counts: dict[str, bool] = {}
    for row in filter(None, map(_ROW.search, lines)):
        thread, cells = row["thread"], [cell.strip() for cell in row["cells"].split("|")]
        if len(cells) > 1:
            if counts.get(thread) and _SIZES.fullmatch(cells[0]):
                yield from _LANE.findall(cells[-1])
        elif peer := _PEER.search(cells[0]):
            # An agent also connects to itself, to copy between a GPU and the host.
            is_remote[thread], counts[thread] = peer[1] != "self", False
        elif _MOVES_STATE.match(cells[0]):
            counts[thread] = is_remote.get(thread, False)
