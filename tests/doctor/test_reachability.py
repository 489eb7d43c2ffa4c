import shutil
import socket
import ssl
import subprocess

import pytest

from hybridkv_checks.doctor import side_channel
from hybridkv_checks.doctor.run import run_doctor
from hybridkv_cli.main import main
from tests.doctor.stand_ins import TOKEN, closed_port, engine, outcome

OWN = {"connector": "mine:Own"}
NIXL, LATER = {"connector": "nixl"}, {"vllm": "0.36.0"}


def examine(*urls, **options):
    return run_doctor(*urls, **{"only": ["engines"], "probe_token": TOKEN, **options})


def examine_pair(prefill=(), decode=(), **options):
    with engine(**{"role": "prefill", **dict(prefill)}) as p:  # noqa: SIM117
        with engine(**{"role": "decode", **dict(decode)}) as d:
            return examine(p, d, **options)


def test_sound_engines_pass_every_check():
    with engine("router", probe=False) as router:
        report = examine_pair({"key": "k"}, {"key": "k"}, router=router, api_key="k")
    assert outcome(report) == ("pass",)
    assert [check.status for check in report.checks] == ["pass"] * 5


@pytest.mark.parametrize(
    ("prefill", "decode", "verdict", "finding"),
    [
        ({"key": "k"}, {}, "fail", "http: api-key-refused"),
        ({}, {"health": 503}, "fail", "http: engine-unhealthy"),
        ({}, {"model": None, "probe": False}, "fail", "http: not-an-engine"),
        ({}, {"probe": False}, "pass", "probe: probe-absent"),
        ({}, {"role": "prefill"}, "fail", "roles: role-mismatch"),
        ({"connector": None}, {}, "fail", "roles: role-mismatch"),
        ({}, {"model": "other"}, "fail", "agreement: engines-unmatched"),
        ({}, LATER, "pass", "agreement: versions-differ"),
        (NIXL, NIXL | LATER, "fail", "agreement: versions-differ"),
        ({}, NIXL, "fail", "agreement: connectors-differ"),
        ({"connector": "mine:Own"}, {}, "pass", "agreement: connectors-differ"),
        ({}, {"dtype": "bfloat16"}, "fail", "agreement: settings-differ"),
        (NIXL, NIXL | {"dtype": "bfloat16"}, "fail", "agreement: settings-differ"),
        (OWN, OWN | {"dtype": "bfloat16"}, "pass", "agreement: settings-differ"),
        ({}, {"path": "/models/m"}, "pass", "agreement: settings-differ"),
        (NIXL | {"path": "/m"}, NIXL | {"path": "/m/"}, "fail", "agreement: settings-differ"),
        (NIXL, NIXL | {"cache": "float32"}, "fail", "agreement: settings-differ"),
        (NIXL, NIXL | {"drafts": True}, "fail", "agreement: settings-differ"),
        (NIXL | {"tp": 2}, NIXL | {"tp": 3}, "fail", "agreement: settings-differ"),
        ({"ticket": None}, {}, "inconclusive", "side-channel: side-channel-unknown"),
        ({"ticket": ["x"]}, {}, "inconclusive", "side-channel: side-channel-unknown"),
        ({"model": None}, {}, "inconclusive", "side-channel: side-channel-unknown"),
    ],
)
def test_each_flaw_is_named(prefill, decode, verdict, finding):
    assert outcome(examine_pair(prefill, decode)) == (verdict, finding)


def test_the_bundled_connector_takes_auto_for_the_type_that_it_stands_for():
    assert outcome(examine_pair({"path": "./m"}, {"cache": "float32"})) == ("pass",)


def test_nixl_takes_a_tp_that_is_a_multiple():
    assert outcome(examine_pair(NIXL | {"tp": 2}, NIXL | {"tp": 4})) == ("pass",)


def test_what_no_probe_shows_is_not_called_checked():
    report = examine_pair(decode={"probe": False})
    assert report.summary.endswith("Not checked: probe and roles.")


def test_every_bad_url_is_named_and_no_secret_is():
    with closed_port() as port, engine("prefill") as p, engine("decode", key="k") as d:
        urls = [f"127.0.0.1:{port}", p]
        report = examine(urls, d, probe_token="wrong-token", api_key="wrong-key")
    assert {finding.where["engine"]: finding.code for finding in report.findings} == {
        "prefill": "engine-unreachable",
        "prefill-2": "probe-token-refused",
        "decode": "api-key-refused",
    }
    assert "Nothing listens" in report.findings[0].hint
    assert "wrong-" not in report.to_json()


def test_a_name_that_does_not_resolve(monkeypatch):
    def fail(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    assert "does not resolve" in examine("localhost:1").findings[0].hint


def test_a_router_that_is_none():
    with engine("router", model=None, health=404) as router:
        assert outcome(examine_pair(router=router)) == ("fail", "http: not-an-engine")


def test_tls(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on PATH")
    line = "openssl req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=test"
    line += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(line.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with engine("prefill", tls=tls) as secure, engine("decode") as plain:
        assert outcome(examine(secure, plain, ca_file=tmp_path / "cert")) == ("pass",)
        untrusted = examine(secure, plain)
        swapped = examine(secure.replace("https", "http"), plain.replace("http", "https"))
    assert outcome(untrusted) == ("fail", "http: tls-failed")
    assert "--ca-file" in untrusted.findings[0].hint
    assert ["https://" in finding.hint for finding in swapped.findings] == [True, False]


def test_a_closed_side_channel_withholds_the_pass():
    with closed_port() as port:
        report = examine_pair({"ticket": {"remote_host": "127.0.0.1", "remote_port": port}})
    assert outcome(report) == ("inconclusive", "side-channel: side-channel-unreachable")


@pytest.mark.parametrize(
    ("prefill", "decode", "expected"),
    [
        ("127.0.0.1", "127.0.0.2", ("fail", "side-channel: side-channel-on-loopback")),
        ("127.0.0.2", "127.0.0.1", ("fail", "side-channel: side-channel-on-loopback")),
        ("127.0.0.2", "127.0.0.2", ("inconclusive", "side-channel: side-channel-unknown")),
    ],
)
def test_a_side_channel_on_loopback_serves_one_machine(monkeypatch, prefill, decode, expected):
    machine = side_channel._machine
    far = frozenset({"another machine"})
    monkeypatch.setattr(side_channel, "_machine", lambda u: far if ".0.2:" in u else machine(u))
    assert outcome(examine_pair({"host": prefill}, {"host": decode})) == expected


def test_machines_are_told_apart_by_address():
    # Numeric addresses: nothing is looked up, and nothing is sent.
    here, also_here, far, same, other = map(
        side_channel._machine,
        (
            f"http://{host}"
            for host in ("127.0.0.1", "[::1]", "192.0.2.1:1", "192.0.2.1:2", "192.0.2.2")
        ),
    )
    assert here == also_here and far == same
    assert far.isdisjoint(here) and far.isdisjoint(other)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--prefill ftp://127.0.0.1", "--prefill must be such as"),
        ("--prefill 127.0.0.1:1 --decode 127.0.0.1:1", "given twice"),
        ("--prefill 127.0.0.1:1 --ca-file nowhere", "Cannot read --ca-file"),
        ("--prefill 127.0.0.1:1 --only ports", "leaves out the engines"),
        ("--only engines", "needs --prefill"),
        ("--only all", "not 'all'"),
        ("--port 70000", "between 1 and 65535"),
        ("--device tpu", "auto, cuda or cpu"),
    ],
)
def test_bad_usage_exits_2(capsys, line, message):
    assert main(["doctor", *line.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_router_alone_vouches_for_no_engine():
    with engine("router", probe=False) as router:
        report = examine(router=router)
    assert [check.status for check in report.checks] == ["pass", *["not-checked"] * 4]
