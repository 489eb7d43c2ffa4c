import importlib.metadata
import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from hybridkv.errors import UsageError
from hybridkv.launch import Command, PairConfig, plan_pair
from hybridkv.launch.planning.ports import Port, claim_ports
from hybridkv.launch.process import fork_server
from hybridkv.probe.settings import TOKEN_VARIABLE, probe_flags
from tests.launch.support import value_of

KV = "--kv-transfer-config"


def transfer_configs(plan):
    return [json.loads(value_of(command, KV)) for command in plan.commands[:2]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": " "}, "MODEL must be"),
        ({"connector": "nxil"}, "Unknown connector 'nxil'"),
        ({"connector": "no_such_module:Class"}, "Cannot find .*no_such_module"),
        ({"prefill_tp": 0}, "--prefill-tp must be"),
        ({"decode_tp": "2"}, "--decode-tp must be"),
        ({"device": "tpu"}, "--device must be"),
        ({"kernels": "fast"}, "--kernels must be"),
        ({"port": 70000}, "--port must be"),
        ({"startup_timeout": float("nan")}, "--startup-timeout must be"),
        ({"vllm_args": "--seed 1"}, "list of words"),
        ({"decode_env": {"A B": "1"}}, "no variable name"),
        ({"vllm_args": ["org/model"]}, "Expected a flag .* 'org/model'"),
        ({"vllm_args": ["--model", "x"]}, "--model cannot"),
        ({"vllm_args": ["--api-key", "x"]}, "API key"),
        ({"decode_env": {"VLLM_API_KEY": "x"}}, "API key"),
        ({"vllm_args": ["--port", "8000"]}, "both engines one port"),
        ({"decode_args": ["--port", "http"]}, "--port must be"),
        ({"decode_args": ["-dp", "2", "-dpn", "1"]}, "--data-parallel-rank cannot"),
        ({"decode_args": ["-dp", "2", "-dpl", "1"]}, "--data-parallel-size-local differs"),
        ({"vllm_args": ["-tp"]}, "needs a value"),
        ({"vllm_args": ["-tp", "two"]}, "whole number"),
        ({"decode_tp": 2, "vllm_args": ["-tp", "4"]}, "--decode-tp is 2"),
        ({"vllm_args": ["--max-model-len", "4k"]}, "4000 is past the 2048"),
        ({"decode_args": ["--served-model-name", "x"]}, "decode engine 'x'"),
        ({"vllm_args": [KV, "{kv_role: x}"]}, "not valid JSON"),
        ({"vllm_args": [KV, '{"kv_role": "kv_producer"}']}, "decode engine the kv_role"),
        ({"vllm_args": [KV, '{"engine_id": "a"}']}, "both engines the engine_id"),
        ({"connector": "json:A", "vllm_args": [KV, '{"kv_connector": "B"}']}, "names B"),
        ({"probe": True, "decode_args": [probe_flags()[0], "mine"]}, "the probe needs"),
    ],
)
def test_bad_input_is_refused_by_name(plan_for, fields, message):
    with pytest.raises(UsageError, match=message):
        plan_for(**fields)


def test_role_flags_override_shared_ones_and_those_the_toys():
    config = PairConfig(
        device="cpu",
        vllm_args=["--max-model-len", "512"],
        decode_args=["--max_model_len=256", "-tp", "2"],
    )
    plan = plan_pair(config)
    prefill, decode, _ = plan.commands
    assert [value_of(c, "--max-model-len") for c in (prefill, decode)] == ["512", "256"]
    assert (plan.max_model_len, plan.config.prefill_tp, plan.config.decode_tp) == (256, 1, 2)
    assert plan.served_model_name == "toy:nemotron-h"
    for command in plan.commands:
        names = [word for word in command.argv if word.startswith("-")]
        assert len(names) == len(set(names))


def test_data_parallel_ranks_get_a_side_channel_each_and_share_one_api_server(plan_for):
    plan = plan_for(prefill_args=["-dp", "3"], decode_args=["-dp", "2", "-asc", "2"])
    assert [value_of(c, "--api-server-count") for c in plan.commands[:2]] == ["1", "2"]
    assert [plan._ports[f"{role} side channel"].count for role in ("prefill", "decode")] == [3, 2]


def test_limits_come_from_the_models_config(plan_for):
    assert (plan_for().max_model_len, plan_for().vocab_size) == (2048, 100)
    stretched = plan_for(vllm_args=["--hf-overrides", '{"rope_parameters": {"factor": 4}}'])
    assert stretched.max_model_len is None


@pytest.mark.parametrize(
    ("connector", "name", "module"),
    [
        ("nixl", "NixlConnector", None),
        ("bundled", "HybridKVConnector", "hybridkv.connector"),
        ("json.decoder:Mine", "Mine", "json.decoder"),
    ],
)
def test_each_role_gets_the_connector(plan_for, connector, name, module):
    plan = plan_for(connector=connector)
    found = [
        (c["kv_connector"], c.get("kv_connector_module_path"), c["kv_role"])
        for c in transfer_configs(plan)
    ]
    assert found == [(name, module, "kv_producer"), (name, module, "kv_consumer")]
    assert plan.connector == connector


def test_a_connector_in_the_working_folder_can_be_imported(plan_for, tmp_path, monkeypatch):
    (tmp_path / "my_connector.py").touch()
    monkeypatch.chdir(tmp_path)
    command = plan_for(connector="my_connector:Mine").commands[0]
    assert command.env["PYTHONPATH"].endswith(str(tmp_path))


def test_a_users_transfer_config_is_kept_and_completed(plan_for):
    shared = {"kv_connector": "TheirConnector", "kv_connector_extra_config": {"a": 1}}
    plan = plan_for(vllm_args=[KV, json.dumps(shared)], decode_args=[f"{KV}.kv_role", "kv_both"])
    prefill, decode = transfer_configs(plan)
    assert prefill == shared | {"kv_role": "kv_producer", "kv_buffer_device": "cpu"}
    assert decode == shared | {"kv_role": "kv_both", "kv_buffer_device": "cpu"}
    assert plan.connector == "TheirConnector"


def test_the_probe_is_off_unless_asked_for_and_its_token_is_in_no_command(plan_for):
    assert probe_flags()[1] not in plan_for().commands[0].argv
    for command in plan_for(probe=True, vllm_args=["--middleware", "mine"]).commands[:2]:
        assert {*probe_flags(), "mine"} <= set(command.argv)
        assert TOKEN_VARIABLE not in command.env


def test_only_the_router_follows_host(plan_for):
    prefill, decode, router = plan_for(host="0.0.0.0").commands
    assert value_of(router, "--host") == "0.0.0.0"
    assert value_of(router, "--prometheus-host") == "127.0.0.1"
    assert value_of(prefill, "--host") == value_of(decode, "--host") == "127.0.0.1"
    assert "--disable-retries" in router.argv


def test_the_conv_layout_is_only_a_default(plan_for, monkeypatch):
    name = "VLLM_SSM_CONV_STATE_LAYOUT"
    monkeypatch.delenv(name, raising=False)
    assert [c.env[name] for c in plan_for(decode_env={name: "SD"}).commands[:2]] == ["DS", "SD"]
    monkeypatch.setenv(name, "SD")
    assert plan_for().commands[0].env[name] == "SD"


@pytest.mark.parametrize(
    ("decode_env", "imports"),
    [({}, 1), ({"VLLM_SSM_CONV_STATE_LAYOUT": "SD"}, 1), ({"VLLM_LOGGING_LEVEL": "DEBUG"}, 2)],
)
def test_engines_share_imports_only_where_that_changes_nothing(plan_for, decode_env, imports):
    commands = plan_for(decode_env=decode_env, router=False).commands
    assert len(fork_server.sharing_imports(commands)) == imports


@pytest.mark.parametrize(
    ("version", "tested"),
    [("0.35.1+cu130", True), ("0.36.0", True), ("0.37.0", False), ("0.35.1.dev7+gabc", False)],
)
def test_another_vllm_is_marked_untested(plan_for, monkeypatch, version, tested):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    assert (plan_for().vllm_version, plan_for().vllm_is_tested) == (version, tested)


def test_a_busy_port_is_refused(plan_for, busy_port):
    with pytest.raises(UsageError, match=f"Port {busy_port} .* router port, is already in use"):
        plan_for(port=busy_port)
    with pytest.raises(UsageError, match="decode port, is already in use"):
        plan_for(decode_args=["--port", busy_port])


def test_a_claimed_port_is_kept_from_others_before_anything_binds_it():
    with ExitStack() as first, ExitStack() as second:
        mine = claim_ports({"a": Port(count=2)}, first)["a"].number
        assert claim_ports({"b": Port(number=mine + 1)}, second)["b"].number != mine + 1
        with pytest.raises(UsageError, match="already in use"):
            claim_ports({"b": Port(number=mine, fixed=True)}, second)
        first.close()
        assert claim_ports({"b": Port(number=mine)}, second)["b"].number == mine


def test_a_shell_reads_a_command_back_exactly():
    words = ["--a", "it's $HOME; `x` \\", "", "--b=\n\t*", '{"k": "é"}']
    show = "import json, os, sys; print(json.dumps([os.environ['V'], *sys.argv[1:]]))"
    command = Command("role", (sys.executable, "-c", show, *words), {"V": "a b'$c"})
    output = subprocess.check_output(["sh", "-c", command.shell()])
    assert json.loads(output) == ["a b'$c", *words]
