"""Launching, watching and stopping, with stand-ins for the engines and the router."""

import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import psutil
import pytest

from hybridkv.errors import EngineError, UsageError
from hybridkv.launch import launch_pair
from hybridkv.launch.process.processes import ProcessTree
from hybridkv.probe.settings import TOKEN_VARIABLE
from tests.launch.support import family, living, titled, value_of, wait_for

pytestmark = pytest.mark.usefixtures("stand_ins")


def seen_by(url):
    return httpx.get(url, trust_env=False, verify=False).json()


def death_of(pair):
    with pytest.raises(EngineError) as error:
        wait_for(pair.raise_if_dead)
    return error.value


def test_processes_run_the_planned_commands_and_end_with_the_block(
    plan_for, tmp_path, monkeypatch, busy_port
):
    # This proxy never answers, so a launcher that used it would never see the engines.
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{busy_port}")
    progress = []
    plan = plan_for(probe=True, startup_timeout=30)
    with launch_pair(plan, tmp_path, progress.append) as pair:
        urls = (pair.prefill_url, pair.decode_url, pair.router_url)
        for command, url in zip(pair.plan.commands, urls, strict=True):
            seen = seen_by(url)
            assert tuple(seen["argv"]) == command.argv
            assert command.env.items() <= seen["env"].items()
            assert (seen["env"].get(TOKEN_VARIABLE) == pair.probe_token) == (url != urls[2])
            assert f"{command.role}: ready at {url}" in progress
        assert "decode: loading weights" in progress
        pair.raise_if_dead()
        processes = family(pair.pids["decode"])
        assert len(processes) == 6
        waiter = threading.Thread(target=pair.wait)
        waiter.start()
    assert living(processes) == []
    waiter.join()
    with pytest.raises(EngineError, match="stopped"):
        pair.raise_if_dead()


def test_one_plan_launches_twice_side_by_side_from_threads_that_end(plan_for, tmp_path):
    plan = plan_for(router=False)
    with ExitStack() as stack:
        with ThreadPoolExecutor() as threads:
            launches = [launch_pair(plan, tmp_path / name) for name in "ab"]
            pairs = list(threads.map(stack.enter_context, launches))
        assert len({url for pair in pairs for url in (pair.prefill_url, pair.decode_url)}) == 4
        for pair in pairs:
            assert tuple(seen_by(pair.decode_url)["argv"]) == pair.plan.commands[1].argv
        with pytest.raises(UsageError, match="Another launch"), launch_pair(plan, tmp_path / "a"):
            pass
        assert "Loading model" in pairs[0].logs["decode"].read_text()


def test_a_chosen_port_that_was_taken_since_planning_is_refused(plan_for, tmp_path):
    port = int(value_of(plan_for().commands[2], "--port"))
    plan = plan_for(port=port)
    with (
        socket.create_server(("127.0.0.1", port)),
        pytest.raises(UsageError, match="already in use"),
        launch_pair(plan, tmp_path),
    ):
        pass


def test_engines_on_one_gpu_start_in_turn(plan_for, tmp_path):
    progress = []
    plan = plan_for(decode_env={"CUDA_VISIBLE_DEVICES": "0"}, router=False)
    with launch_pair(plan, tmp_path, progress.append) as pair:
        ready = progress.index(f"prefill: ready at {pair.prefill_url}")
    assert progress.index("decode: starting on GPU 0") > ready


@pytest.mark.parametrize(
    ("behaviour", "timeout", "kind", "message"),
    [
        (
            "refuse-flag",
            30,
            UsageError,
            "decode engine's settings: unrecognized arguments: --bogus",
        ),
        ("crash", 30, EngineError, "decode engine exited with code 1 while starting: .*no room"),
        ("hang", 0.2, EngineError, "engine was not ready after 0.2 s"),
    ],
)
def test_a_failed_start_is_explained_and_leaves_nothing(
    plan_for, tmp_path, behaviour, timeout, kind, message
):
    before = psutil.Process().children()
    plan = plan_for(decode_env={"STAND_IN": behaviour}, startup_timeout=timeout, router=False)
    with pytest.raises(kind, match=message), launch_pair(plan, tmp_path):
        pass
    assert set(psutil.Process().children()) <= set(before)


def test_another_thread_gives_up_a_launch_that_hangs(plan_for, tmp_path):
    before = psutil.Process().children()
    plan = plan_for(decode_env={"STAND_IN": "hang"}, router=False)
    stop = threading.Event()
    threading.Timer(0.1, stop.set).start()
    with pytest.raises(EngineError, match="stopped"), launch_pair(plan, tmp_path, stop=stop):
        pass
    assert set(psutil.Process().children()) <= set(before)


def test_each_kind_of_death_is_named(plan_for, tmp_path):
    with launch_pair(plan_for(), tmp_path) as pair:
        processes = family(pair.pids["decode"])
        with pair.logs["decode"].open("a") as log:
            log.write("Traceback (most recent call last):\nMemoryError: the pool\n")
        titled(pair.pids["decode"], "VLLM::EngineCore").kill()
        error = death_of(pair)
        assert error.message.startswith("The decode engine lost its EngineCore process")
        assert error.message.endswith("MemoryError: the pool")
        assert str(pair.logs["decode"]) in error.hint

        psutil.Process(pair.pids["router"]).kill()
        wait_for(lambda: "The router was killed by SIGKILL" in death_of(pair).message)
    assert living(processes) == []


def test_nothing_outlives_a_killed_supervisor(plan_for, tmp_path):
    with launch_pair(plan_for(router=False), tmp_path) as pair:
        processes = family(pair.pids["decode"])
        processes[0].kill()
        wait_for(lambda: not living(processes))
        assert "The supervisor was killed by SIGKILL" in death_of(pair).message


def test_a_descendant_that_left_the_session_and_ignores_sigterm_is_ended(tmp_path):
    log = tmp_path / "log"
    tree = ProcessTree(log, grace_seconds=0.1)
    try:
        tree.start("a", ["setsid", "-f", "sh", "-c", "trap '' TERM; echo $$; sleep 60"], {}, log)
        stubborn = psutil.Process(int(wait_for(log.read_text)))
    finally:
        tree.close()
    assert living([stubborn]) == []


@pytest.mark.parametrize("ending", ["closed", "launcher gone", "supervisor killed"])
@pytest.mark.parametrize("parent", ["", "long" * 20], ids=["usual", "long"])
def test_the_temporary_folder_holds_a_socket_and_goes_with_the_processes(
    ending, parent, tmp_path, monkeypatch
):
    if parent:
        (tmp_path / parent).mkdir()
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path / parent))
    log = tmp_path / "log"
    with closing(ProcessTree(log, grace_seconds=0.1)) as tree:
        tree.start("a", ["sh", "-c", "echo $TMPDIR; exec sleep 60"], {}, log)
        folder = Path(wait_for(log.read_text).strip())
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(folder / str(uuid.uuid4())))
        if ending == "launcher gone":
            tree._supervisor.stdin.close()
            wait_for(lambda: not folder.exists())
        elif ending == "supervisor killed":
            tree._supervisor.kill()
    assert not folder.exists()
