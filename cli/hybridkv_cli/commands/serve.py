"""`hybridkv serve`."""

import json
import os
import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from rich.text import Text

from hybridkv.launch import Pair, launch_pair, plan_pair
from hybridkv.probe.settings import TOKEN_VARIABLE
from hybridkv.roles import ENGINE_ROLES
from hybridkv.transfer_config import BOOTSTRAP_PORT_VARIABLE, router_protocol
from hybridkv_checks.wording import counted
from hybridkv_cli.console import progress_printer, stdout
from hybridkv_cli.dry_run import print_dry_run
from hybridkv_cli.options import OutputOptions, ReplicatedEngineOptions, Without, option, switch
from hybridkv_cli.options.output import run_folder
from hybridkv_cli.target import Target


def serve(
    *,
    role: Annotated[
        str | None, option("--role", "SIDE", "Start only prefill or only decode, with no router.")
    ] = None,
    host: Annotated[
        str, option("--host", "ADDRESS", "Where the router listens, or with --role the engines.")
    ] = "127.0.0.1",
    port: Annotated[
        int | None, option("--port", "N", "The port there. Default: a free one.")
    ] = None,
    prefill_networks: Annotated[
        str | None,
        option(
            "--prefill-networks",
            "NET[,NET...]",
            "Where decode may find a prefill engine that starts elsewhere. "
            "Default with --role decode: the network that --host is in.",
        ),
    ] = None,
    probe: Annotated[
        bool, switch("--probe", "Add the probe, which lets the checks read the engines' cache.")
    ] = False,
    engine: ReplicatedEngineOptions,
    output: Annotated[OutputOptions, Without("against", "share")],
) -> None:
    """Serve a model on prefill and decode engines behind vllm-router, until Ctrl-C."""
    networks = [] if prefill_networks is None else prefill_networks.split(",")
    config = engine.config(
        role=role,
        router=role is None,
        probe=probe,
        host=host,
        port=port,
        prefill_networks=[network.strip() for network in networks],
    )
    plan = plan_pair(engine.planted(config))
    if engine.dry_run:
        print_dry_run(plan, output.as_json)
        return

    folder = run_folder(output.out, "serve")
    progress = progress_printer()
    Target(plan).announce(folder, progress)
    with ExitStack() as stack:
        pair = stack.enter_context(launch_pair(plan, folder, progress))
        stack.callback(progress, "stopping")
        if engine.plant:
            stack.callback(
                lambda: progress(f"{engine.plant} fired {counted(pair.firings(), 'time')}")
            )
        token_file = None
        if pair.probe_token:
            token_file = _write_secret(folder / "probe-token", pair.probe_token)
            stack.callback(token_file.unlink, missing_ok=True)
        if output.as_json:
            _print_json(pair, token_file)
        else:
            _print_ready(pair, token_file)
        pair.wait()


def _write_secret(path: Path, secret: str) -> Path:
    # A file that is already there would keep its old permissions.
    path.unlink(missing_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(secret)
    return path.absolute()


def _print_ready(pair: Pair, token_file: Path | None) -> None:
    ready = Text("Ready", "bold green")
    stdout.print(ready + Text(f" at {pair.router_url}/v1", "none") if pair.router_url else ready)
    width = max(map(len, pair.names()))
    for name in pair.names():
        stdout.print(f"  {name:{width}}  {pair.endpoints[name].url}")
    if token_file:
        stdout.print(f"  the probe's token is in {token_file}")
    stdout.print(f"\n{_curl(pair) if pair.router_url else _next_steps(pair, token_file)}")
    stdout.print("\nPress Ctrl-C to stop.")


def _curl(pair: Pair) -> str:
    request = {"model": pair.plan.served_model_name, "prompt": "Hello there", "max_tokens": 16}
    curl = ["curl", f"{pair.router_url}/v1/completions"]
    if any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ):
        curl += ["--noproxy", "*"]
    curl += ["-H", "Content-Type: application/json", "-d", json.dumps(request)]
    return shlex.join(curl)


def _next_steps(pair: Pair, token_file: Path | None) -> str:
    urls = shlex.join(
        word
        for role in ENGINE_ROLES
        for url in [pair.endpoints[name].url for name in pair.names(role)] or ["URL"]
        for word in (f"--{role}", url)
    )
    lines = ["Once the other side is up, check the pair, or put a router in front of it:"]
    lines += [f"  hybridkv verify-transfer {urls}"]
    lines += [f"  vllm-router --vllm-pd-disaggregation {urls}"]
    if router_protocol(pair.endpoints[pair.names()[0]].transfer) == "mooncake":
        lines[-1] += " --kv-connector mooncake"
        lines += [f"Add each prefill engine's {BOOTSTRAP_PORT_VARIABLE} after its URL."]
    if token_file:
        lines += [f"Export this token as {TOKEN_VARIABLE} for the other side and the check."]
    return "\n".join(lines)


def _print_json(pair: Pair, token_file: Path | None) -> None:
    ready = {
        "schema": 1,
        "model": pair.plan.served_model_name,
        "connector": pair.plan.connector,
        "device": pair.plan.device,
        "vllm_version": pair.plan.vllm_version,
        "urls": {name: endpoint.url for name, endpoint in pair.endpoints.items()},
        "pids": pair.pids,
        "logs": {role: str(path) for role, path in pair.logs.items()},
        "probe_token_file": token_file and str(token_file),
    }
    stdout.print(json.dumps(ready))
