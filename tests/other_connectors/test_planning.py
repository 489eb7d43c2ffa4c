"""What the launcher writes, and refuses, for each connector. Nothing is started."""

import importlib.metadata
import importlib.util
import json
import os

import pytest

from hybridkv.compat.known_bugs import State
from hybridkv.connector_table import CARRIERS, EXTRA, connector_name, lease_seconds
from hybridkv.errors import EngineError, UsageError
from hybridkv.faults import planting
from hybridkv.faults.settings import PLANT_VARIABLE, ROLE_VARIABLE
from hybridkv.launch import PairConfig, launch_pair, plan_pair
from hybridkv.launch.planning.connector_limits import check_mooncake_installed
from hybridkv.launch.process import fork_server
from hybridkv.transfer_config import BOOTSTRAP_PORT_VARIABLE, KV_TRANSFER_FLAG, named_connector
from hybridkv_cli.main import main
from tests.launch.support import pretend_addresses, value_of

BUNDLED = named_connector("bundled")
OFFLOAD = {"kv_connector": "OffloadingConnector"}
LMCACHE = {"kv_connector": "LMCacheConnectorV1"}


def plan(toy="nemotron-h", given=None, **fields):
    flags = [KV_TRANSFER_FLAG, json.dumps(given)] if given else []
    return plan_pair(PairConfig(model=f"toy:{toy}", device="cpu", **{"vllm_args": flags, **fields}))


def multi(*members):
    return {"kv_connector": "MultiConnector", EXTRA: {"connectors": list(members)}}


@pytest.fixture
def vllm_35(monkeypatch):
    """The release with the most limits."""
    monkeypatch.setattr("hybridkv.launch.planning.plan.installed_vllm", lambda: "0.35.0")


@pytest.fixture
def mooncake(tmp_path, monkeypatch):
    """The source of a stand-in for the transfer engine, on a machine with loopback alone."""
    pretend_addresses(monkeypatch)
    (tmp_path / "mooncake").mkdir()
    for name in ("__init__.py", "engine.py"):
        (tmp_path / "mooncake" / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return tmp_path / "mooncake" / "engine.py"


@pytest.mark.parametrize("suffix", ["", "+offload"])
@pytest.mark.parametrize("name", [*CARRIERS, "json:Mine"])
def test_a_plan_names_its_connector_as_it_was_asked_for(name, suffix):
    assert plan(connector=name + suffix).connector == name + suffix


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ({"kv_connector": "NixlPullConnector"}, "nixl"),
        ({"kv_connector": "NixlConnector", EXTRA: {"transfer_mode": "push"}}, "nixl-push"),
        (BUNDLED | {EXTRA: {"transfer_mode": "push", "list": []}}, "bundled-push"),
        (multi(OFFLOAD, multi(BUNDLED, LMCACHE)), "offload+bundled+LMCacheConnectorV1"),
    ],
)
def test_a_users_own_spelling_is_recognised(given, name):
    assert connector_name(given) == name


def test_each_setting_reaches_the_member_that_reads_it():
    extra = {"lease_seconds": 5, "cpu_bytes_to_use": 1000}
    given = {"kv_load_failure_policy": "recompute", EXTRA: extra}
    transfer = plan(given=given, connector="bundled-push+offload").transfer_of("prefill")
    ours, offloader = transfer[EXTRA]["connectors"]
    assert ours[EXTRA] == {"transfer_mode": "push", "lease_seconds": 5}
    assert offloader[EXTRA] == {"cpu_bytes_to_use": 1000}
    assert (ours["kv_role"], offloader["kv_role"]) == ("kv_producer", "kv_both")
    assert (ours["kv_load_failure_policy"], ours["kv_buffer_device"]) == ("recompute", "cpu")
    assert lease_seconds(transfer) == 5


def test_the_router_and_the_checks_learn_each_mooncake_prefills_port():
    planned = plan(connector="mooncake", prefills=2)
    *engines, router = planned.commands
    assert value_of(router, "--kv-connector") == "mooncake"
    for command in engines[:2]:
        port = command.env[BOOTSTRAP_PORT_VARIABLE]
        url = f"http://127.0.0.1:{value_of(command, '--port')}"
        assert router.argv[router.argv.index(url) + 1] == port
        assert planned.transfer_of(command.role)["bootstrap_port"] == int(port)
    assert {BOOTSTRAP_PORT_VARIABLE, "MC_FORCE_TCP"} <= planned.additions[0].env.keys()
    assert len(fork_server.sharing_imports(engines)) == 1
    assert lease_seconds(planned.transfer_of("prefill")) == 480


def test_mooncake_announces_the_address_of_its_side():
    side = plan(connector="mooncake", role="prefill", router=False, host="127.0.0.2")
    assert side.commands[0].env["VLLM_HOST_IP"] == "127.0.0.2"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"connector": "offload"}, "Unknown connector"),
        ({"connector": "nixl+offload+offload"}, "Unknown connector"),
        ({"vllm_args": ["--kv-offloading-size", "1"]}, "would replace the connector"),
        ({"given": {EXTRA: [1]}}, "must be a JSON object"),
        ({"given": multi()}, "needs a list of connectors"),
        ({"given": multi("NixlConnector")}, "needs a list of connectors"),
        ({"given": multi(BUNDLED | {"kv_role": "kv_producer"})}, "decode engine the kv_role"),
        ({"given": multi(BUNDLED, OFFLOAD), "connector": "nixl"}, r"names bundled\+offload"),
        ({"given": multi(named_connector("no_such_module:A"))}, "Cannot find .*no_such_module"),
    ],
)
def test_bad_input_is_refused_by_name(fields, message):
    with pytest.raises(UsageError, match=message):
        plan(**fields)


@pytest.mark.parametrize(
    ("toy", "fields", "message"),
    [
        ("lfm2", {"connector": "nixl-push"}, "not a short convolution"),
        ("mamba2", {"connector": "nixl+offload"}, "no attention layer"),
        ("qwen3.5", {"given": LMCACHE}, "hybrid cache manager"),
        ("nemotron-h", {"given": multi(BUNDLED, LMCACHE)}, "LMCacheConnectorV1 cannot carry"),
        ("gemma3", {"given": multi(OFFLOAD, BUNDLED)}, "is listed before HybridKVConnector"),
    ],
)
def test_a_known_limit_is_told_before_anything_starts(toy, fields, message, tmp_path, vllm_35):
    with pytest.raises(EngineError, match=message), launch_pair(plan(toy, **fields), tmp_path):
        pass
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("toy", "fields"),
    [
        ("lfm2", {"connector": "bundled+offload"}),
        ("lfm2", {"connector": "json:NixlConnector"}),
        ("gemma3", {"given": LMCACHE}),
        ("nemotron-h", {"given": multi(OFFLOAD, BUNDLED)}),
    ],
)
def test_other_set_ups_are_let_through(toy, fields, vllm_35):
    cautions = []
    plan(toy, **fields).check_connector(cautions.append)
    assert cautions == []


@pytest.mark.parametrize("command", [["serve"], ["serve", "--json"], ["sweep", "--model"]])
def test_a_dry_run_tells_a_known_limit_too(command, capsys, vllm_35):
    assert main([*command, "toy:lfm2", "--connector", "nixl", "--device", "cpu", "--dry-run"]) == 0
    assert "error: NixlConnector cannot carry this model" in capsys.readouterr().out


@pytest.mark.parametrize("fault", ["state-step-count", "state-step-count@prefill"])
def test_an_engine_of_both_roles_is_told_that_it_takes_the_faults_of_p(fault):
    both = PairConfig(vllm_args=[KV_TRANSFER_FLAG, json.dumps({"kv_role": "kv_both"})])
    sides = [planting(both, fault).env_of(role) for role in ("prefill", "decode")]
    assert [env.get(ROLE_VARIABLE) for env in sides] == ["prefill", None]


def test_a_planted_pair_still_shares_its_import():
    config = planting(PairConfig(device="cpu", router=False), "state-step-count")
    assert len(fork_server.sharing_imports(plan_pair(config).commands)) == 1


def test_a_fault_is_planted_only_where_its_connector_runs():
    fault = "success-wrong-bytes"
    nested = planting(PairConfig(connector="bundled+offload"), fault)
    assert nested.decode_env[PLANT_VARIABLE] == fault
    theirs = json.dumps(multi(named_connector("nixl"), OFFLOAD))
    with pytest.raises(UsageError, match="only with --connector bundled"):
        planting(PairConfig(vllm_args=[KV_TRANSFER_FLAG, theirs]), fault)


def test_a_limit_ends_with_the_release_that_lifted_it(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.36.0")
    cautions = []
    plan("lfm2", connector="nixl").check_connector(cautions.append)
    assert cautions == []


def test_a_family_with_no_mamba_layer_in_this_model_is_not_recurrent():
    config = {"model_type": "granitemoehybrid", "mamba_n_heads": 8, "layer_types": ["attention"]}
    assert not State.of(config).recurrent
    assert State.of(config | {"layer_types": ["attention", "mamba"]}).recurrent
    assert State.of({"model_type": "kimi_linear", "linear_attn_config": {"heads": 4}}).recurrent


def test_known_wrong_state_is_a_caution_so_that_a_check_can_show_it():
    cautions = []
    plan("gemma3", connector="nixl-push", router=False).check_connector(cautions.append)
    assert ["sliding window" in caution for caution in cautions] == [True]


def test_mooncake_starts_with_its_cautions(mooncake):
    cautions = []
    plan(connector="mooncake", decode_tp=2).check_connector(cautions.append)
    assert ["unequal TP" in caution for caution in cautions] == [True]


@pytest.mark.parametrize("address", ["192.0.2.7", "fe80::7%eth0"])
@pytest.mark.parametrize(
    "fields",
    [
        {"connector": "mooncake"},
        {"connector": "mooncake+offload", "host": "localhost"},
        {"connector": "mooncake", "decode_args": ["--host", "0.0.0.0"]},
        {"given": multi(BUNDLED, {"kv_connector": "MooncakeStoreConnector"})},
    ],
)
def test_mooncake_is_refused_where_it_would_be_open_unasked(mooncake, monkeypatch, address, fields):
    pretend_addresses(monkeypatch, (address, None))
    with pytest.raises(EngineError, match="would listen on every interface") as error:
        plan(**fields).check_connector(print)
    assert "unshare" in error.value.hint


@pytest.mark.parametrize("fields", [{"host": "0.0.0.0"}, {"vllm_args": ["--host", "0.0.0.0"]}])
def test_mooncake_only_warns_once_an_outside_host_is_asked_for(mooncake, monkeypatch, fields):
    pretend_addresses(monkeypatch, ("192.0.2.7", None))
    cautions = []
    plan(connector="mooncake", **fields).check_connector(cautions.append)
    assert ["every interface" in caution for caution in cautions] == [True]


def test_a_missing_library_of_mooncake_is_named(mooncake):
    mooncake.write_text("raise ImportError('libibverbs.so.1: cannot open shared object file')")
    with pytest.raises(EngineError, match=r"does not load: .*libibverbs") as error:
        plan(connector="mooncake").check_connector(print)
    assert "libibverbs1" in error.value.hint


def test_a_missing_mooncake_names_the_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(EngineError, match="not installed") as error:
        check_mooncake_installed(os.environ)
    assert "mooncake extra" in error.value.hint
