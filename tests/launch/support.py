"""Stand-ins and helpers. Run as a module, this is `hybridkv` with the stand-ins in place."""

import json
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

from hybridkv.launch.planning import devices, engine, plan

REPOSITORY = Path(__file__).parents[2]
CONFIG = {
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "vocab_size": 100,
}


def write_safetensors(path):
    header = json.dumps({"w": {"dtype": "U8", "shape": [64], "data_offsets": [0, 64]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(64))


def write_model(folder, **config):
    """A folder that passes every check before launch, and that no real engine could load."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    (folder / "tokenizer.json").write_text('{"model": {}}')
    write_safetensors(folder / "model.safetensors")
    return folder


def use_stand_ins(folder, set_attribute):
    """Pretend to have two GPUs, on which engines are executed, and execute stand-ins."""
    script = folder / "stand-in"
    source = Path(__file__).with_name("stand_in_server.py").read_text()
    script.write_text(f"#!{sys.executable}\n{source}")
    script.chmod(0o755)
    for module in (engine, plan):
        set_attribute(module, "program", lambda name: str(script))
    set_attribute(devices, "find_gpus", lambda device: ["0", "1"])


def pretend_addresses(monkeypatch, *addresses):
    """This machine seems to have loopback, and these pairs of an address and its mask."""

    def entry(address, netmask):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return SimpleNamespace(family=family, address=address, netmask=netmask)

    found = {"lo": [entry("127.0.0.1", "255.0.0.0")], "eth0": [entry(*it) for it in addresses]}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)


def value_of(command, flag):
    return command.argv[command.argv.index(flag) + 1]


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def living(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def family(pid):
    """The supervisor of the process `pid`, and everything below it."""
    supervisor = psutil.Process(pid).parent()
    return [supervisor, *supervisor.children(recursive=True)]


def titled(pid, title):
    children = psutil.Process(pid).children(recursive=True)
    return next(child for child in children if child.cmdline()[0].startswith(title))


if __name__ == "__main__":
    from hybridkv_cli.main import run

    use_stand_ins(Path(sys.argv.pop(1)), setattr)
    run()


def assert_no_kernel_was_interpreted(folder):
    for log in folder.rglob("*.log"):
        # The host platform says so once for each kernel that it has left to the interpreter.
        assert "interpret" not in log.read_text(errors="replace"), log
