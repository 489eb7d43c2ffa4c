"""A canary in the place of each key and token must show nowhere."""

import shlex
import socket
import subprocess
import sys

import pytest

from hybridkv.client import logs
from hybridkv.errors import UsageError
from hybridkv.launch import PairConfig, plan_pair
from hybridkv.launch.planning.flags import Flags
from hybridkv.secrecy import masked, masked_words, refuse_secrets
from hybridkv_checks import SweepOptions, load_matrix
from hybridkv_checks.layout import planner
from hybridkv_checks.layout.setup import set_up
from hybridkv_checks.sweep.plan import plan_sweep
from hybridkv_cli.main import main

CANARY = "7070707070"
INLINE = [
    """--model-loader-extra-config '{"s3_secret_access_key": "@"}'""",
    """--kv-transfer-config '{"kv_connector_extra_config": {"url": "redis://:@@host"}}'""",
    "--additional-config.store.password @",
    """--watermark-config '{"key": @}'""",
    "--watermark-config.key=@",
    "--otlp-traces-endpoint https://host/v1?api_key=@",
    "--otlp-traces-endpoint https://@@host/v1",
    """--model-loader-extra-config '{"sas_token": "@"}'""",
]


def words(text):
    return shlex.split(text.replace("@", CANARY).replace(CANARY * 2, f"{CANARY}@"))


@pytest.mark.parametrize(
    "text",
    [
        *INLINE,
        "--api-key a @",
        "--api_k=@",
        "--hf-tok @",
        "--prefill-args '--seed 1 --hf-token @'",
        "--decode-args=--api-key=@",
        "--prefill https://user:@@host:1",
        "--x {hf_token:@}",
        "--prefill user:@@host",
        "--router=@@10.0.0.1:8000",
    ],
)
def test_a_secret_is_masked_under_any_spelling(text):
    assert CANARY in " ".join(words(text))
    assert CANARY not in " ".join(masked_words(words(text)))


@pytest.mark.parametrize("text", INLINE)
def test_a_secret_that_no_variable_can_carry_is_refused(text):
    with pytest.raises(UsageError, match="holds a secret") as error:
        refuse_secrets(words(text))
    assert CANARY not in error.value.message


def test_other_settings_are_left_alone():
    given = words(
        """--token-file f --max-tokens 3 --tokenizer a --x '{"eos_token": "a", "key": 1}' """
        """--watermark-config '{"key_file": "f"}' --y http://[::1]:80/a --spec-tokens=2"""
    )
    assert masked_words(given) == given
    refuse_secrets([*given, "--chat-template", "{% set token=1 %}"])
    assert masked("hf_token=None; give --api-key --json") == "hf_token=None; give --api-key --json"


@pytest.mark.parametrize("command", ["verify-transfer", "scan-tables", "layout"])
@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_dry_run_shows_none(tmp_path, capsys, command, form):
    (tmp_path / "c.yaml").write_text(f"hf_token: '{CANARY}'")
    flags = ["--config", str(tmp_path / "c.yaml"), "--api-k", CANARY]
    assert main([command, "--device", "cpu", "--dry-run", *form, "--", *flags]) == 0
    assert CANARY not in "".join(capsys.readouterr())


def test_a_sweep_plans_and_keeps_none(tmp_path, capsys):
    (path := tmp_path / "m.toml").write_text(
        f"""model = "toy:qwen3"
        [[row]]
        args = "--hf-token {CANARY}"
        env = {{ AWS_SECRET_ACCESS_KEY = "{CANARY}" }}
        [[row]]
        args = "--additional-config.password {CANARY}"
        """
    )
    assert main(["sweep", "--matrix", str(path), "--device", "cpu", "--dry-run"]) == 0
    shown = "".join(capsys.readouterr())
    plan = plan_sweep(load_matrix(path), SweepOptions(device="cpu"))
    assert "holds a secret" in shown
    assert CANARY not in shown + str([row.settings() for row in plan.rows])


@pytest.mark.parametrize("command", ["verify-transfer", "doctor"])
def test_an_engine_out_of_reach_costs_no_key(tmp_path, capsys, command):
    with socket.socket() as prefill, socket.socket() as decode:
        urls = []
        for role, closed in (("prefill", prefill), ("decode", decode)):
            closed.bind(("127.0.0.1", 0))
            urls += [f"--{role}", f"http://user:{CANARY}@127.0.0.1:{closed.getsockname()[1]}"]
        only = ["--only", "engines"] if command == "doctor" else []
        options = [*urls, *only, "--api-key", CANARY, "--out", str(tmp_path)]
        assert main([command, *options]) in (1, 3)
    written = "".join(path.read_text() for path in tmp_path.iterdir())
    assert CANARY not in written + "".join(capsys.readouterr())


def test_no_complaint_quotes_one(tmp_path, capsys):
    (tmp_path / "c.yaml").write_text(f"api-key: {CANARY}: x")
    (tmp_path / "m.toml").write_text(f'[[row]]\nenv = "HF_TOKEN={CANARY}"')
    for text in (
        f"verify-transfer -- --config {tmp_path}/c.yaml",
        """verify-transfer -- --hf-overrides '{"hf_token": "@"'""",
        "verify-transfer -- --api-key @ @",
        f"sweep --matrix {tmp_path}/m.toml",
    ):
        assert main(words(text)) == 2
    assert CANARY not in "".join(capsys.readouterr()) + repr(Flags.parse(words("--api-key @")))


def test_an_error_from_a_log_is_masked(tmp_path):
    error = f"OSError: 401 with {{'authorization': 'Bearer {CANARY}'}} at https://u:{CANARY}@h/"
    (tmp_path / "log").write_text(f"Traceback (most recent call last):\n  x\n{error}\n")
    assert logs.root_cause(tmp_path / "log") == (
        "OSError: 401 with {'authorization': '***'} at https://u:***@h/"
    )


def test_the_planner_gets_the_hubs_token_by_variable(tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "plan_commands", lambda commands, *_: commands)
    monkeypatch.setenv("VLLM_API_KEY", "no router is planned, so it does not matter")
    config = PairConfig(prefill_args=["--hf-token", CANARY], decode_env={"HF_TOKEN": CANARY})
    commands = planner.plan_engines(set_up(config), tmp_path, print)
    assert [command.env["HF_TOKEN"] for command in commands] == [CANARY] * 2
    assert not any(CANARY in " ".join(command.argv) for command in commands)


@pytest.mark.parametrize(
    "variable", ["NGC_TOKEN=@", "HTTPS_PROXY=http://bob:@@proxy", "'HEADERS=Authorization=@'"]
)
def test_no_command_shows_a_variable_that_holds_one(variable):
    name, _, value = words(variable)[0].partition("=")
    plan = plan_pair(PairConfig(device="cpu", decode_env={name: value, "X_PER_TOKEN": "1"}))
    assert CANARY not in "".join(command.shell() for command in plan.commands)
    assert plan._engines["decode"].secrets == {name: value}


def test_the_flag_alone_asks_for_the_stored_token():
    assert Flags.parse(["--hf-token", "--seed", "1"]).words() == ("--seed", "1")


def test_the_process_list_shows_none():
    script = (
        "import sys; from hybridkv.secrecy import hide_secrets_in_title as hide; hide();"
        "print(open('/proc/self/cmdline').read().rstrip('\\0 ')); print(sys.argv[-1])"
    )
    arguments = [sys.executable, "-c", script, "doctor", "--api-key", CANARY]
    shown = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    assert shown.splitlines() == ["hybridkv doctor --api-key ***", CANARY]
