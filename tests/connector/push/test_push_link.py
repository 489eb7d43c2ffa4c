"""Writes that wait behind a cut link never land on blocks that D has given back. Over IPv6."""

import json
import os
import subprocess
import sys

import pytest

from hybridkv.launch.namespaces import NoNamespaces, two_hosts
from tests.connector.engines import ROOT
from tests.connector.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.matrix]


class Side:
    def __init__(self, stack, host, *args):
        ucx = {"UCX_TLS": "self,tcp", "UCX_NET_DEVICES": host.interface, "UCX_TCP_AF_PRIO": "inet6"}
        ours, theirs = os.pipe()
        self.process = subprocess.Popen(
            [*host.prefix, sys.executable, "-m", "tests.connector.remote", str(theirs), *args],
            stdin=subprocess.PIPE,
            pass_fds=[theirs],
            cwd=ROOT,
            env=os.environ | ucx,
        )
        os.close(theirs)
        self._answers = stack.enter_context(open(ours))  # noqa: SIM115
        stack.callback(self.process.communicate)
        stack.callback(self.process.kill)

    def __call__(self, *call):
        self.process.stdin.write(f"{json.dumps(call)}\n".encode())
        self.process.stdin.flush()
        return json.loads(self._answers.readline())


@pytest.fixture
def link(stack):
    try:
        return stack.enter_context(two_hosts())
    except NoNamespaces as error:
        pytest.skip(error.message)


def cut_while_writing(stack, link, machine, guard="on"):
    prefill = Side(stack, link.prefill, "prefill", link.prefill.ipv6, machine)
    decode = Side(stack, link.decode, "decode", guard)
    link.limit(8)
    decode("start", prefill("prefill", 0))
    link.cut()
    assert decode("outcome") == "timeout"
    return prefill, decode


def heal_and_drain(link):
    """Until P's host has nothing left to send."""
    link.limit(None)
    link.heal()

    def unsent():
        table = subprocess.check_output([*link.prefill.prefix, "cat", "/proc/net/tcp6"], text=True)
        return sum(int(row.split()[4].split(":")[0], 16) for row in table.splitlines()[1:])

    until(lambda: not unsent(), seconds=60, pause=0.1)


@pytest.mark.parametrize("guard", ["on", "none"])
def test_what_a_killed_p_left_in_its_socket_lands_only_without_the_guard(stack, link, guard):
    prefill, decode = cut_while_writing(stack, link, "same", guard)
    # On one machine, a P that lives might write by other ways.
    assert guard == "none" or not decode("has_settled")
    prefill.process.kill()
    until(lambda: decode("has_settled"), pause=0.05)
    decode("reuse_the_blocks")
    heal_and_drain(link)
    if guard == "none":
        until(lambda: decode("bytes_overwritten"))
    else:
        assert decode("bytes_overwritten") == 0


@pytest.mark.parametrize("machine", ["same", "other"])
def test_both_sides_recover_from_a_cut(stack, link, machine):
    prefill, decode = cut_while_writing(stack, link, machine)
    if machine == "same":
        heal_and_drain(link)
    until(lambda: decode("has_settled"), pause=0.05)
    decode("reuse_the_blocks")
    heal_and_drain(link)
    assert prefill("is_free")
    assert decode("bytes_overwritten") == 0
    decode("start", prefill("prefill", 1))
    assert decode("outcome") is None
    assert decode("holds", 1)
