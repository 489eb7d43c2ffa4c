"""The transport that a report names is the one that UCX says it chose."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from hybridkv.client.deployment import Deployment, Endpoint
from hybridkv.client.transports import PRINT_TABLES, chosen_in, transport_of

READ = "remote memory read by ucp_get*(multi) into cuda/GPU0 from cuda/dev[0]"
WRITE = "remote memory write by ucp_put*(multi) from cuda/GPU0 to cuda/dev[0]"
PLANNED_WRITE = "remote memory write by ucp_put* from host memory to host"
TWO_AGENTS = """
import os, numpy as np, torch
from multiprocessing import Pipe
from hybridkv.connector.layout.plan import Runs
from hybridkv.connector.transport import Transfers, Transport

(ours, theirs), memory = Pipe(), torch.ones(1 << 16)
is_reader = os.fork()
transport = Transport(memory.device)
transport.register(memory)
if is_reader:
    remote = transport.connect(ours.recv())
    run = Runs(*np.array([[memory.data_ptr()], [memory.data_ptr()], [memory.nbytes]]))
    if OPERATION:
        transfers = Transfers(transport, write=OPERATION == "write")
        transfers.start([(remote, run)])
        transfers.finish(30)
    ours.send(None)
    os.wait()
else:
    ours.close()
    theirs.send(transport.describe(None))
    theirs.recv()
os._exit(0)
"""


def table(peer, operation, *rows, thread="host:7 :0"):
    cells = [f"agent {peer} cfg#1", operation, "Range | Description | Config", *rows]
    return [f"[1798588074.505678] [{thread}]   | {it} |" for it in cells]


def deployment(log):
    return Deployment({"decode": Endpoint(name="decode", url="", log=log)}, "model", None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operation", "allowed", "named"),
    [
        ("read", "self,tcp", "tcp/lo"),
        pytest.param("write", "self,tcp", "tcp/lo", marks=pytest.mark.matrix),
        pytest.param("", "self,sm,tcp", "unknown", marks=pytest.mark.matrix),
    ],
)
def test_it_is_read_from_a_real_ucx(tmp_path, operation, allowed, named):
    env = os.environ | PRINT_TABLES | {"UCX_NET_DEVICES": "lo", "UCX_TLS": allowed}
    command = [sys.executable, "-c", f"OPERATION = {operation!r}{TWO_AGENTS}"]
    with (tmp_path / "log").open("w") as log:
        root = Path(__file__).parents[2]
        subprocess.run(command, env=env, cwd=root, stdout=log, check=True, timeout=120)
    assert "ucp_put" in (tmp_path / "log").read_text()
    assert transport_of(deployment(tmp_path / "log")) == named


def test_every_lane_of_every_size_is_named():
    rails = "9..inf | zero-copy | 50% on rc_mlx5/mlx5_0:1/path0 and 50% on rc_mlx5/mlx5_1:1"
    lines = table("inter-node", READ, "0..8 | software emulation | tcp/eth0", rails)
    assert list(chosen_in(lines)) == ["tcp/eth0", "rc_mlx5/mlx5_0:1", "rc_mlx5/mlx5_1:1"]


@pytest.mark.parametrize(
    ("peer", "operation"),
    [("self", READ), ("intra-node", PLANNED_WRITE), ("intra-node", "active message by ucp_am")],
)
def test_tables_that_move_no_state_are_passed_over(peer, operation):
    moving = table("intra-node", WRITE, "0..inf | zero-copy | cuda_ipc/cuda")
    idle, beside = (table(peer, operation, "0 | short | tcp/lo", thread=it) for it in "ab")
    interleaved = [line for pair in zip(moving, beside, strict=True) for line in pair]
    following = [line.replace("[a]", "[host:7 :0]") for line in idle]
    assert list(chosen_in(interleaved + following)) == ["cuda_ipc/cuda"]


def test_without_a_log_it_is_unknown(tmp_path):
    assert transport_of(deployment(None)) == transport_of(deployment(tmp_path / "no")) == "unknown"
