"""Each row of the table against the installed vLLM, by the row's own command."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import pytest

from hybridkv.compat.known_bugs import KNOWN_BUGS, RequestFacts, Side, State, matches
from hybridkv.compat.releases import NEWEST, installed_vllm, is_tested, release_of
from hybridkv.connector_table import connector_name
from hybridkv.errors import EngineError
from hybridkv.launch import plan_pair
from hybridkv.launch.namespaces import NoNamespaces, loopback_only
from hybridkv.launch.planning.connector_limits import check_mooncake_installed, pair_facts
from hybridkv.launch.planning.engine import user_flags
from hybridkv.launch.planning.models import find_model
from hybridkv.toys import get_toy
from hybridkv_checks.layout.setup import set_up
from hybridkv_cli.exit_codes import ExitCode
from hybridkv_cli.main import main
from hybridkv_cli.options import EngineOptions
from tests.cli.support import run_for_report
from tests.layout.support import plan_all

pytestmark = pytest.mark.slow
# A twin takes long to build, so its rows are shown by their commands alone.
ON_TOYS = {name: bug for name, bug in KNOWN_BUGS.items() if "twin:" not in bug.command}

# tests/transfer has pairs that show more of the bugs, and asks more of their findings.
IN_CI = ("nixl-edited-history", "nixl-draft-taps-shifted", "nixl-same-settings")


def split(line):
    """A shell line's variables, and its words after `hybridkv`."""
    words = shlex.split(line)
    start = words.index("hybridkv")
    return dict(word.split("=", 1) for word in words[:start]), words[start + 1 :]


def start(line, prefix, folder, stack, errors=None):
    env, (command, *words) = split(line)
    argv = [*prefix, sys.executable, "-m", "hybridkv_cli", command, "--json"]
    if "--prefill" not in words:
        argv += ["--device", "cpu"]
    process = subprocess.Popen(
        [*argv, *words], env=os.environ | env, cwd=folder, stdout=subprocess.PIPE, stderr=errors
    )
    stack.enter_context(process)
    stack.callback(process.terminate)
    return process


def network_for(bug, stack):
    """A namespace's prefix, for Mooncake, which listens on every interface, and for fixed ports."""
    if "mooncake" not in bug.connectors and not bug.server:
        return ()
    try:
        if "mooncake" in bug.connectors:
            check_mooncake_installed(os.environ)
        return stack.enter_context(loopback_only())
    except (EngineError, NoNamespaces) as error:
        pytest.skip(error.message)


class Result(NamedTuple):
    exit_code: int
    finding: str | None
    text: str


def run(bug, folder):
    with ExitStack() as stack:
        prefix = network_for(bug, stack)
        if bug.server:
            assert start(bug.server, prefix, folder, stack).stdout.readline()
        env, (command, *words) = split(bug.command)
        if command == "serve":
            errors = stack.enter_context((folder / "errors").open("w"))
            server = start(bug.command, prefix, folder, stack, errors)
            exit_code = ExitCode.PASS if server.stdout.readline() else server.wait()
            return Result(exit_code, None, (folder / "errors").read_text())
        if prefix or env:
            check = start(bug.command, prefix, folder, stack)
            report = json.loads(check.communicate(timeout=180)[0])
            exit_code = check.returncode
        else:
            exit_code, report = run_for_report(command, "--device", "cpu", "--out", folder, *words)
    finding = next((finding["code"] for finding in report["findings"]), None)
    return Result(exit_code, finding, report["summary"])


@pytest.fixture(scope="module")
def results():
    """By command, since rows of different releases may share one."""
    return {}


def marks_of(bug):
    """CI runs a few, each on the last release that has its bug.

    The other runs only measure vLLM, whose releases never change. An untested vLLM gets them all.
    """
    if not is_tested(installed_vllm()):
        return ()
    is_last = release_of(installed_vllm()) == (bug.last or NEWEST)
    return () if is_last and bug.name in IN_CI else pytest.mark.matrix


@pytest.mark.every_release
@pytest.mark.parametrize(
    "bug", [pytest.param(bug, id=name, marks=marks_of(bug)) for name, bug in KNOWN_BUGS.items()]
)
def test_the_command_shows_the_bug_on_just_the_releases_of_its_row(bug, results, tmp_path):
    if bug.command not in results:
        results[bug.command] = run(bug, tmp_path)
    exit_code, finding, text = results[bug.command]
    if bug.may_be_in(installed_vllm()):
        assert exit_code != ExitCode.PASS, "vLLM has fixed this: give the row its last release"
        assert (exit_code, finding) == (1 if bug.is_silent else 3, bug.finding), text
        assert re.search(bug.error, text), text
        assert bug.effect not in ("wrong-state", "fatal") or bug.name in text, text
    elif bug.otherwise:
        assert re.search(bug.otherwise, text), text
    else:
        assert exit_code == ExitCode.PASS, text


class Parsed(BaseException):
    """Ends a command as soon as it has read its options, past its own handlers."""


def config_of(bug):
    env, words = split(bug.server or bug.command)
    read = EngineOptions.config

    def stop(*args, **kwargs):
        raise Parsed(read(*args, **kwargs))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed) as parsed:
        patch.setattr(EngineOptions, "config", stop)
        main(words)
    return replace(parsed.value.args[0], device="cpu", prefill_env=env, decode_env=env)


def launchers_facts(bug):
    """On a release that has the bug, and with vLLM's class in place of a module:Class."""
    config = config_of(bug)
    engines = list(plan_pair(config)._engines.values())
    model = find_model(config.model, user_flags(config, "prefill"))
    facts = pair_facts(model, engines[0], engines[-1], f"{bug.first}.0", config.router)
    names = [connector_name({"kv_connector": n.rpartition(":")[2]}) for n in facts.connectors]
    return replace(facts, connectors=names)


def applies(bug, facts):
    return bug in [match.bug for match in matches(facts)]


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    """Of the pairs that config.json and the flags say too little of, from one import of vLLM."""
    unsettled = [bug for bug in ON_TOYS.values() if not applies(bug, launchers_facts(bug))]
    commands = {}
    for bug, config in zip(unsettled, map(config_of, unsettled), strict=True):
        get_toy(config.model.removeprefix("toy:")).build()
        commands |= {f"{bug.name}-{it.role}": it for it in set_up(config).commands}
    return plan_all(commands, None, tmp_path_factory.mktemp("plans"))


@pytest.mark.parametrize("bug", ON_TOYS.values(), ids=ON_TOYS)
def test_the_command_meets_the_condition_of_its_row(bug, plans):
    facts = launchers_facts(bug)
    if f"{bug.name}-decode" in plans:
        prefill, decode = (
            replace(Side.of_plan(plans[f"{bug.name}-{role}"]), vllm=facts.decode.vllm)
            for role in ("prefill", "decode")
        )
        # The default scenario has such requests.
        request = RequestFacts(
            prompt_tokens=1,
            padded=decode.draft_tokens > 0,
            ends_in_image="vision" in bug.command,
            edited_history=True,
        )
        facts = replace(
            facts,
            prefill=prefill,
            decode=decode,
            state=State.of_plan(decode.plan),
            request=None if "--lengths" in bug.command else request,
        )
    assert [match.bug.name for match in matches(facts)] == [bug.name]
