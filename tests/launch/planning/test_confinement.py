"""Where a launched D lets a request name P. Nothing is started, and nothing connects."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from hybridkv.connector_table import EXTRA
from hybridkv.errors import UsageError
from hybridkv.launch import PairConfig, plan_pair
from hybridkv.launch.across import PairAcross
from hybridkv.transfer_config import KV_TRANSFER_FLAG, PREFILL_NETWORKS_VARIABLE
from hybridkv_cli.main import main
from tests.launch.support import pretend_addresses


def plan(**fields):
    return plan_pair(PairConfig(device="cpu", router=False, **fields))


def extra(**settings):
    return [KV_TRANSFER_FLAG, json.dumps({EXTRA: settings})]


def env_of(planned, name):
    return next(command.env for command in planned.commands if command.role == name)


def allowed(planned, name="decode"):
    return env_of(planned, name).get(PREFILL_NETWORKS_VARIABLE)


def channel(planned, name="prefill", replica=0):
    env = env_of(planned, name)
    return f"{env['HYBRIDKV_SIDE_CHANNEL_HOST']}:{int(env['HYBRIDKV_SIDE_CHANNEL_PORT']) + replica}"


@pytest.fixture
def machine(monkeypatch):
    """It has outside addresses, on which no port is really claimed."""
    pretend_addresses(
        monkeypatch,
        ("192.0.2.7", "255.255.255.0"),
        ("198.51.100.7", "255.255.255.255"),
        ("2001:db8::7", "ffff:ffff:ffff:ffff::"),
    )
    monkeypatch.setattr("hybridkv.launch.planning.ports._claim", lambda port, claims: None)


@pytest.mark.parametrize("connector", ["bundled", "bundled-push", "bundled+offload", "json:Mine"])
def test_d_is_confined_to_the_p_that_starts_with_it(connector):
    planned = plan(connector=connector)
    assert (allowed(planned), allowed(planned, "prefill")) == (channel(planned), None)


def test_every_d_admits_every_replica_of_every_p():
    planned = plan(prefills=2, decodes=2, engine_args={"prefill-2": ["--data-parallel-size", "2"]})
    channels = [channel(planned), *(channel(planned, "prefill-2", n) for n in range(2))]
    assert allowed(planned) == allowed(planned, "decode-2") == ",".join(channels)


def test_a_port_that_moves_at_launch_is_followed():
    planned = plan()
    name = "prefill side channel"
    moved = {**planned._ports, name: replace(planned._ports[name], number=5600)}
    assert allowed(replace(planned, _ports=moved)) == "127.0.0.1:5600"


@pytest.mark.parametrize(
    ("host", "port", "entry"),
    [("::1", 5600, "[::1]:5600"), ("[::1]", 0, "[::1]:0"), ("localhost", "56", "localhost:56")],
)
def test_an_address_in_the_config_of_p_is_followed(host, port, entry):
    flags = extra(side_channel_host=host, side_channel_port=port)
    assert allowed(plan(prefill_args=flags)) == entry


def test_across_two_hosts_d_admits_p_at_its_end_of_the_link(tmp_path):
    prefill, decode = (
        SimpleNamespace(ipv4=f"198.51.100.{n}", interface="veth", forward=lambda *_: "")
        for n in (1, 2)
    )
    pair = PairAcross(plan(), tmp_path, SimpleNamespace(prefill=prefill, decode=decode), print)
    assert allowed(pair._plan_of("decode")) == channel(pair._plan_of("prefill"))
    assert allowed(pair._plan_of("decode")).startswith("198.51.100.1:")


@pytest.mark.parametrize(
    ("host", "networks"),
    [
        ("127.0.0.1", "127.0.0.0/8,::1/128"),
        ("192.0.2.7", "192.0.2.0/24"),
        ("2001:db8::7", "2001:db8::/64"),
    ],
)
def test_a_lone_d_is_confined_to_its_own_network(machine, host, networks):
    planned = plan(role="decode", host=host)
    assert (allowed(planned), planned.cautions) == (networks, [])
    assert planned.additions[0].env[PREFILL_NETWORKS_VARIABLE] == networks


def test_a_network_of_one_address_is_warned_of(machine):
    (caution,) = plan(role="decode", host="198.51.100.7").cautions
    assert "--prefill-networks" in caution


def test_the_user_names_the_networks_of_a_lone_d(machine, monkeypatch, capsys):
    monkeypatch.setenv(PREFILL_NETWORKS_VARIABLE, "203.0.113.0/24")
    assert allowed(plan(role="decode", host="192.0.2.7")) == "203.0.113.0/24"
    words = "serve --role decode --host 192.0.2.7 --device cpu --dry-run --json --prefill-networks"
    assert main([*words.split(), "2001:db8::/32, p.example:5600"]) == 0
    (command,) = json.loads(capsys.readouterr().out)["commands"]
    assert command["env"][PREFILL_NETWORKS_VARIABLE] == "2001:db8::/32,p.example:5600"


def test_named_networks_come_on_top_of_a_launched_p():
    planned = plan(prefill_networks=["192.0.2.0/24"])
    assert allowed(planned) == f"{channel(planned)},192.0.2.0/24"


def test_an_engines_own_setting_is_kept():
    assert allowed(plan(decode_args=extra(prefill_networks=[]))) is None
    assert allowed(plan(decode_env={PREFILL_NETWORKS_VARIABLE: "::1"})) == "::1"


def test_a_connector_of_vllm_cannot_be_confined_and_says_so(machine):
    planned = plan(connector="nixl", role="decode", host="192.0.2.7")
    assert allowed(planned) is None
    assert any("whatever address a request names" in caution for caution in planned.cautions)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prefill_networks": ["192.0.2.7/24"]}, "has host bits set"),
        ({"prefill_networks": [""]}, "does not appear to be"),
        ({"connector": "nixl"}, "needs a decode engine with the bundled connector"),
        ({"role": "prefill"}, "needs a decode engine"),
        ({"decode_args": extra(prefill_networks=["::1"])}, "beside an engine's own"),
    ],
)
def test_networks_that_would_not_hold_are_refused(fields, message):
    with pytest.raises(UsageError, match=message):
        plan(**{"prefill_networks": ["192.0.2.0/24"], **fields})
