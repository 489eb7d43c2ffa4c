"""Real vLLM engines, NIXL and vllm-router, on the host platform."""

import ipaddress
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import psutil
import pytest

from hybridkv.client.engine import EngineClient, RequestFailed
from hybridkv.errors import EngineError, UsageError
from hybridkv.host import host_environment
from hybridkv.launch import PairConfig, launch_pair, plan_pair
from tests.launch.support import living, titled, wait_for

# The openai client marks its completions call as deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

MODEL = "toy:nemotron-h"
GREEDY = {"model": MODEL, "max_tokens": 6, "temperature": 0, "extra_body": {"ignore_eos": True}}


def client(url):
    import openai

    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=http)


def tokens_received(url):
    metrics = httpx.get(f"{url}/metrics", trust_env=False).text
    return float(re.search(r"^vllm:external_prefix_cache_hits_total\S* (\S+)", metrics, re.M)[1])


def shared_memory(processes):
    paths = {area.path for process in processes for area in process.memory_maps()}
    return {path for path in paths if path.startswith("/dev/shm/psm_")}


@contextmanager
def hybridkv_serve(folder, **env):
    command = [sys.executable, "-m", "hybridkv_cli", "serve", "--device", "cpu", "--out", folder]
    command += ["--startup-timeout", "120"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | env) as cli:
        try:
            message = ""
            while "Ctrl-C" not in message:
                line = cli.stdout.readline()
                assert line, "hybridkv serve ended"
                message += line
            yield cli, message
        finally:
            cli.kill()


class TestServe:
    """One `hybridkv serve`, which the last test kills."""

    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, tmp_path_factory):
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            proxy = f"http://127.0.0.1:{deaf.getsockname()[1]}"
            folder = tmp_path_factory.mktemp("serve")
            with hybridkv_serve(folder, http_proxy=proxy, HTTP_PROXY=proxy) as (cli, message):
                yield cli, message, re.findall(r"http://[\d.:]+", message)[:3]

    @pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
    def test_the_curl_line_works(self, served):
        (curl,) = (line for line in served[1].splitlines() if line.startswith("curl "))
        assert b'"finish_reason"' in subprocess.check_output(curl, shell=True, timeout=60)

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_completion_moves_state_and_answers_as_one_engine_does(self, served, stream):
        router, prefill, decode = served[2]
        request = GREEDY | {"prompt": f"{stream}: the state of a hybrid model moves from here"}
        before = tokens_received(decode)
        answer = client(router).completions.create(**request, stream=stream)
        text = "".join(part.choices[0].text for part in (answer if stream else [answer]))
        assert text
        assert text == client(prefill).completions.create(**request).choices[0].text
        wait_for(lambda: tokens_received(decode) > before)

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_chat_moves_state_and_answers_as_one_engine_does(self, served, stream):
        router, prefill, decode = served[2]
        request = GREEDY | {"messages": [{"role": "user", "content": f"{stream}, is it not?"}]}
        before = tokens_received(decode)
        answer = client(router).chat.completions.create(**request, stream=stream)
        if stream:
            text = "".join(part.choices[0].delta.content or "" for part in answer)
        else:
            text = answer.choices[0].message.content
        assert text
        assert text == client(prefill).chat.completions.create(**request).choices[0].message.content
        wait_for(lambda: tokens_received(decode) > before)

    def test_everything_listens_on_loopback_only(self, served):
        addresses = {
            connection.laddr.ip
            for process in psutil.Process(served[0].pid).children(recursive=True)
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        }
        assert addresses
        assert all(ipaddress.ip_address(address).is_loopback for address in addresses)

    def test_kill_9_of_the_launcher_leaves_no_process(self, served):
        processes = psutil.Process(served[0].pid).children(recursive=True)
        assert sum("EngineCore" in process.cmdline()[0] for process in processes) == 2
        served[0].kill()
        wait_for(lambda: not living(processes))


@pytest.mark.matrix
def test_a_refused_handshake_and_a_dead_worker_are_explained_and_nothing_is_left(tmp_path):
    config = PairConfig(
        device="cpu",
        connector="nixl",
        prefill_tp=2,
        decode_tp=2,
        decode_args=["--dtype", "bfloat16"],
    )
    with launch_pair(plan_pair(config), tmp_path) as pair:
        processes = psutil.Process(pair.pids["decode"]).parent().children(recursive=True)
        queues = shared_memory(processes)
        assert pair.root_cause("decode") is None
        request = {"model": MODEL, "prompt": "Hello there, decode", "max_tokens": 1}
        url = f"{pair.router_url}/v1/completions"
        assert httpx.post(url, json=request, trust_env=False, timeout=60).status_code == 500
        assert "compatibility hash mismatch" in pair.root_cause("decode")
        with pytest.raises(RequestFailed, match="The router answered HTTP 500"):
            EngineClient(pair, "router").post("/v1/completions", json.dumps(request).encode())
        pair.raise_if_dead()

        titled(pair.pids["decode"], "VLLM::Worker_TP1").kill()
        with pytest.raises(EngineError, match="The decode engine lost its Worker_TP1 process"):
            pair.wait()
    assert living(processes) == []
    assert queues
    assert not any(map(os.path.exists, queues))


@pytest.mark.matrix
def test_a_flag_that_vllm_refuses_is_bad_usage(tmp_path):
    plan = plan_pair(PairConfig(device="cpu", decode_args=["--bogus", "1"], router=False))
    message = "decode engine's settings: unrecognized arguments: --bogus 1"
    with pytest.raises(UsageError, match=message), launch_pair(plan, tmp_path):
        pass


@pytest.mark.matrix
def test_an_engine_core_that_cannot_start_gives_its_own_reason(tmp_path):
    # The connector reads its options in the engine core, beneath the server that is watched.
    flags = ("--kv-transfer-config", '{"kv_connector_extra_config": {"side_channel_host": "::"}}')
    plan = plan_pair(PairConfig(device="cpu", decode_args=flags, router=False))
    message = "The decode engine exited .* while starting: .*side_channel_host is '::'"
    with pytest.raises(EngineError, match=message), launch_pair(plan, tmp_path):
        pass


def test_the_shared_imports_are_safe_to_fork_and_agree_with_our_reading_of_flags():
    script = """
import os

read, lookup = set(), type(os.environ).__getitem__
type(os.environ).__getitem__ = lambda self, name: read.add(name) or lookup(self, name)
from hybridkv.launch.planning import flags
from hybridkv.launch.process import fork_server

fork_server.import_vllm()
assert "TRITON_INTERPRET" in read
# The plugin that reads this runs again in each engine.
read.remove("HYBRIDKV_PLANT")
# An import without this is the one that users get.
read.discard("PYTEST_CURRENT_TEST")
assert not read & fork_server.READ_AFTER_IMPORT, read & fork_server.READ_AFTER_IMPORT
assert len(os.listdir("/proc/self/task")) == 1

from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

actions = make_arg_parser(FlexibleArgumentParser())._option_string_actions
del actions["--config"]
settings = {}
for name, action in actions.items():
    ours, _ = flags.Flags.parse([name, "value"]).words()
    assert actions[ours] is action, name
    assert settings.setdefault(flags.Flag(ours).setting, action.dest) == action.dest, name
for name, start in flags._SHORTEST_STARTS.items():
    assert [other for other in actions if other.startswith(start)] == [name]
"""
    environment = {
        name: value for name, value in os.environ.items() if "CONV_STATE" not in name
    } | host_environment()
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
