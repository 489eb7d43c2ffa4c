"""Mooncake's transfer engine between two hosts, which keeps it off this machine's network."""

import json
import os
import secrets
import subprocess
import sys
from contextlib import ExitStack

import pytest

from hybridkv.errors import EngineError
from hybridkv.launch.namespaces import NoNamespaces, two_hosts
from hybridkv.launch.planning.connector_limits import check_mooncake_installed
from hybridkv.probe.settings import TOKEN_VARIABLE

pytestmark = [pytest.mark.slow, pytest.mark.matrix]

HYBRIDKV = (sys.executable, "-m", "hybridkv_cli")


@pytest.fixture
def link():
    with ExitStack() as stack:
        try:
            check_mooncake_installed(os.environ)
            hosts = stack.enter_context(two_hosts())
        except (EngineError, NoNamespaces) as error:
            pytest.skip(error.message)
        yield hosts


def serve(host, role, folder, stack):
    options = f"--role {role} --host {host.ipv4} --connector mooncake --device cpu --probe --json"
    argv = [*host.prefix, *HYBRIDKV, "serve", *options.split(), "--out", folder / role]
    server = stack.enter_context(subprocess.Popen(argv, stdout=subprocess.PIPE))
    stack.callback(server.terminate)
    return server


def test_attached_engines_pass_with_their_state_on_the_link(link, tmp_path, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, secrets.token_hex(16))
    with ExitStack() as stack:
        servers = {
            role: serve(getattr(link, role), role, tmp_path, stack)
            for role in ("prefill", "decode")
        }
        argv = [*link.decode.prefix, *HYBRIDKV, "verify-transfer", "--lengths", "2,65,150"]
        for role, server in servers.items():
            argv += [f"--{role}", json.loads(server.stdout.readline())["urls"][role]]
        done = subprocess.run([*argv, "--json", "--out", tmp_path], stdout=subprocess.PIPE)
    report = json.loads(done.stdout)
    assert (report["verdict"], report["environment"]["connector"]) == ("pass", "mooncake")
    moved = report["evidence"]["comparisons"]["transfer"]["bytes_compared"]
    assert link.bytes_sent(link.prefill) > moved > 0
