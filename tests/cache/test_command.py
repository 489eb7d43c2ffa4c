import json
import subprocess
import sys
from pathlib import Path

import pytest

from hybridkv_cli.main import main

ROOT = Path(__file__).parents[2]


def transfer_config(capsys, *words):
    assert main(["verify-cache", "--device", "cpu", "--dry-run", "--json", *words]) == 0
    (command,) = json.loads(capsys.readouterr().out)["commands"]
    argv, flag = command["argv"], "--kv-transfer-config"
    return json.loads(argv[argv.index(flag) + 1]) if flag in argv else None


def test_the_default_is_one_engine_with_no_connector(capsys):
    assert transfer_config(capsys) is None


@pytest.mark.parametrize(
    ("name", "connector"),
    [("offload", "OffloadingConnector"), ("simple-offload", "SimpleCPUOffloadConnector")],
)
def test_an_offloader_keeps_the_users_settings(capsys, name, connector):
    size = "--kv-transfer-config.kv_connector_extra_config.cpu_bytes_to_use", "1000"
    config = transfer_config(capsys, "--connector", name, "--", *size)
    assert (config["kv_connector"], config["kv_role"]) == (connector, "kv_both")
    assert config["kv_connector_extra_config"] == {"cpu_bytes_to_use": 1000}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--connector nixl", "which verify-transfer checks"),
        ("--connector nowhere:Class", "Cannot find the connector's module"),
        ("--scenario evictions", "There is no scenario 'evictions'"),
        ("--http-only", "Give --engine URL"),
        ("--engine 127.0.0.1:1 --engine 127.0.0.1:2", "checks one engine"),
        ("--engine 127.0.0.1:1 --tp 2", "--tp is for engines that hybridkv starts"),
        ("--connector offload -- --kv-offloading-size 1", "would replace the connector"),
        ("--plant store-damaged", "only with --connector simple-offload"),
        ('-- --kv-transfer-config {"kv_connector":"NixlConnector"}', "has no peer"),
    ],
)
def test_bad_usage_names_its_cause(capsys, line, cause):
    assert main(["verify-cache", *line.split()]) == 2
    assert cause in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("toy:mamba2 --connector simple-offload", "needs a cache group of full attention"),
        (
            '-- --kv-transfer-config {"kv_connector":"LMCacheConnectorV1"}',
            "cannot carry this model",
        ),
    ],
)
def test_an_offloader_that_cannot_carry_the_model_starts_nothing(tmp_path, capsys, line, cause):
    assert (
        main(["verify-cache", "--device", "cpu", "--json", "--out", str(tmp_path), *line.split()])
        == 3
    )
    assert cause in json.loads(capsys.readouterr().out)["summary"]
    assert not list(tmp_path.glob("*.log"))


def test_an_lmcache_that_does_not_fit_is_refused_before_a_launch(tmp_path, monkeypatch, capsys):
    from hybridkv.launch.planning import connector_limits

    (tmp_path / "lmcache.py").write_text("from json import an_internal_that_has_moved")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(connector_limits, "_LMCACHE_CONNECTOR", "lmcache")
    line = "verify-cache toy:qwen3 --connector lmcache --device cpu --json --out"
    assert main([*line.split(), str(tmp_path / "out")]) == 3
    assert "cannot import name 'an_internal" in json.loads(capsys.readouterr().out)["summary"]


def test_a_pytest_run_that_does_not_use_the_plugin_imports_nothing_of_it(tmp_path):
    test = "import sys\ndef test():\n    assert not [m for m in sys.modules if 'hybridkv' in m]\n"
    (tmp_path / "test_other.py").write_text(test)
    run = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True)
    assert run.returncode == 0, run.stdout


def test_the_how_to_shows_the_example_as_it_is():
    example = (ROOT / "examples/offloader/test_conformance.py").read_text()
    assert example in (ROOT / "docs/how-to/changed-offloader.md").read_text()
