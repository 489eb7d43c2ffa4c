"""Engines that hybridkv's checks did not start: on other hosts, and from a plain `vllm serve`."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from hybridkv.errors import EngineError
from hybridkv.host import host_environment
from hybridkv.launch import attach
from hybridkv.launch.namespaces import NoNamespaces, two_hosts
from hybridkv.launch.planning.engine import program
from hybridkv.launch.process.processes import ProcessTree
from hybridkv.probe.settings import TOKEN_VARIABLE
from hybridkv.toys import get_toy
from hybridkv_cli.main import main

pytestmark = [pytest.mark.slow, pytest.mark.matrix]

HYBRIDKV = (sys.executable, "-m", "hybridkv_cli")
ROLES = ("prefill", "decode")


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_two_hosts_are_checked_across_their_link(family, tmp_path, monkeypatch):
    if family == "ipv6" and not os.path.exists("/proc/net/if_inet6"):
        pytest.skip("this kernel has no IPv6")
    monkeypatch.setenv(TOKEN_VARIABLE, "a-token-for-both-hosts")
    get_toy("nemotron-h").build()
    with ExitStack() as stack:
        try:
            link = stack.enter_context(two_hosts())
        except NoNamespaces as error:
            pytest.skip(error.message)
        sides = []
        for role in ROLES:
            host = getattr(link, role)
            words = ["serve", "--role", role, "--host", getattr(host, family), "--device", "cpu"]
            words += ["--probe", "--json", "--out", tmp_path / role]
            side = subprocess.Popen([*host.prefix, *HYBRIDKV, *words], stdout=subprocess.PIPE)
            stack.enter_context(side)
            stack.callback(side.terminate)
            sides.append(side)
        urls = [json.loads(side.stdout.readline())["urls"] for side in sides]
        words = [word for url in urls for role in url for word in (f"--{role}", url[role])]
        before = link.bytes_sent(link.prefill)
        words += ["--json", "--out", tmp_path]
        check = [*link.decode.prefix, *HYBRIDKV, "verify-transfer", *words]
        done = subprocess.run(check, stdout=subprocess.PIPE, timeout=300)
        crossed = link.bytes_sent(link.prefill) - before
    report = json.loads(done.stdout)
    assert (done.returncode, report["findings"]) == (0, [])
    assert getattr(link.prefill, family) in report["environment"]["urls"]["prefill"]
    assert crossed > report["evidence"]["comparisons"]["transfer"]["bytes_compared"] > 0


def test_the_printed_flags_make_a_plain_vllm_serve_checkable(certificate, tmp_path, capsys):
    """With TLS and a key. Only prefill gets the probe, so what is left is what HTTP shows."""
    toy, key = get_toy("nemotron-h"), "sk-canary-1234"
    toy.build()
    tree = ProcessTree(tmp_path / "launcher.log")
    with ExitStack() as stack:
        stack.callback(tree.close)
        urls = []
        for role in ROLES:
            probe = ["--probe"] if role == "prefill" else []
            assert (
                main(["serve", "--role", role, *probe, "--device=cpu", "--dry-run", "--json"]) == 0
            )
            shown = json.loads(capsys.readouterr().out)
            added, (planned,) = shown["additions"][role], shown["commands"]
            port = planned["argv"][planned["argv"].index("--port") + 1]
            own = [program("vllm"), "serve", str(toy.path), *toy.serve_args]
            own += ["--host", "127.0.0.1", "--port", port, "--enable-prompt-tokens-details"]
            own += ["--ssl-certfile", str(certificate[0]), "--ssl-keyfile", str(certificate[1])]
            env = host_environment() | added["env"] | {"VLLM_API_KEY": key, TOKEN_VARIABLE: "t"}
            env["VLLM_HOST_IP"] = "127.0.0.1"
            tree.start(role, [*own, *added["flags"]], env, tmp_path / f"{role}.log")
            urls.append(f"https://127.0.0.1:{port}")
        deadline = time.monotonic() + 300
        while True:
            try:
                attach(*urls, api_key=key, ca_file=certificate[0], probe_token="t")
                break
            except EngineError:
                assert not tree.exits()
                assert time.monotonic() < deadline
                time.sleep(0.5)
        words = ["--prefill", urls[0], "--decode", urls[1], "--ca-file", certificate[0]]
        words += ["--api-key", key, "--out", tmp_path / "out", "--share"]
        check, env = [*HYBRIDKV, "verify-transfer", *words], os.environ | {TOKEN_VARIABLE: "t"}
        done = subprocess.run(check, env=env, capture_output=True, text=True)
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (done.returncode, [f["code"] for f in report["findings"]][:1]) == (3, ["probe-absent"])
    assert [check["status"] for check in report["checks"][:2]] == ["pass", "pass"]
    written = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert not [text for text in (*written, done.stdout, done.stderr) if key in text]
