import json
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from hybridkv.errors import EngineError
from hybridkv_cli.commands import serve
from hybridkv_cli.main import main
from hybridkv_cli.options.output import run_folder
from tests.launch.support import REPOSITORY, family, living, wait_for

SERVE = ["serve", "--device", "cpu"]


def test_flags_after_the_dashes_reach_both_engines_when_model_is_left_out(capsys):
    arguments = ["--decode-args", "--seed 2 --x 'a b'", "--dry-run", "--json", "--", "--seed", "1"]
    assert main([*SERVE, *arguments]) == 0
    prefill, decode, _ = (
        " ".join(c["argv"]) for c in json.loads(capsys.readouterr().out)["commands"]
    )
    assert "toy:nemotron-h" in prefill
    assert "--seed 1" in prefill
    assert "--seed 2 --x a b" in decode
    assert "--seed 1" not in decode


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["toy:[bold]x"], "Unknown model toy:[bold]x"),
        (["--decode-tp", "3"], "does not divide"),
        (["--prefill-args", "--x 'a"], "--prefill-args into words: no closing quotation"),
        (["--block-size", "32"], "go after --"),
        (["--out", __file__], "it is a file"),
    ],
)
def test_bad_usage_exits_2_with_a_short_message(capsys, arguments, message):
    assert main([*SERVE, *arguments]) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert "Traceback" not in output.err
    assert output.out == ""


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (EngineError("x"), 3),
        (KeyError(), 3),
        (EOFError(), 3),
        (BrokenPipeError(32, "x"), 3),
        (KeyboardInterrupt(), 130),
    ],
)
def test_no_trouble_of_our_own_exits_1(monkeypatch, error, code):
    def fail(config):
        raise error

    monkeypatch.setattr(serve, "plan_pair", fail)
    assert main(SERVE) == code


def test_help_and_planning_import_nothing_heavy():
    script = f"""
import sys
from hybridkv_cli.main import main
assert main(["--help"]) == main([*{SERVE}, "--dry-run", "--probe"]) == 0
assert not {{"torch", "transformers", "vllm"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_runs_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_folder(None, "serve") != run_folder(None, "serve")
    assert len(list(tmp_path.glob("reports/runs/*-serve-*"))) == 2


@pytest.mark.usefixtures("stand_ins")
def test_a_dry_run_is_a_script_that_starts_all_three_processes(model, capsys):
    assert main(["serve", str(model), "--dry-run"]) == 0
    with subprocess.Popen(["sh", "-c", capsys.readouterr().out], start_new_session=True) as shell:
        try:
            tree = psutil.Process(shell.pid)
            wait_for(lambda: sum(bool(p.net_connections()) for p in tree.children(True)) == 3)
        finally:
            processes = [tree, *tree.children(True)]
            for process in living(processes):
                process.kill()


@contextmanager
def serving(model, tmp_path, *arguments):
    command = [sys.executable, "-m", "tests.launch.support", tmp_path, "serve", model, "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*command, "--out", tmp_path, *arguments], cwd=REPOSITORY, **pipes
    ) as cli:
        try:
            yield cli, json.loads(cli.stdout.readline())
        finally:
            cli.kill()


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_no_process_outlives_the_launcher(model, tmp_path, number, code):
    with serving(model, tmp_path) as (cli, ready):
        processes = family(ready["pids"]["decode"])
        cli.send_signal(number)
        assert cli.wait(30) == code
        if number == signal.SIGKILL:
            wait_for(lambda: not living(processes))
        assert living(processes) == []
        assert "Traceback" not in cli.stderr.read()


def test_the_token_is_private_and_a_death_ends_the_command(model, tmp_path):
    with serving(model, tmp_path, "--probe") as (cli, ready):
        token_file = tmp_path / "probe-token"
        assert ready["probe_token_file"] == str(token_file)
        assert token_file.stat().st_mode & 0o777 == 0o600
        token = token_file.read_text()
        processes = family(ready["pids"]["decode"])
        assert not any(token in " ".join(process.cmdline()) for process in processes)

        psutil.Process(ready["pids"]["prefill"]).kill()
        assert cli.wait(30) == 3
        errors = cli.stderr.read()
    assert "The prefill engine was killed by SIGKILL" in errors
    assert token not in errors + json.dumps(ready)
    assert not token_file.exists()
    assert living(processes) == []
