"""A planned pair with each engine on its own host, where either can be killed and started again."""

import os
import secrets
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from hybridkv.client.deployment import Deployment
from hybridkv.errors import EngineError, UsageError
from hybridkv.faults.firings import count_firings
from hybridkv.launch.namespaces import Link, two_hosts
from hybridkv.launch.planning.config import LOOPBACK
from hybridkv.launch.planning.plan import PairPlan
from hybridkv.launch.process.pair import Pair, Progress, _build_toy, _claim_log_dir, _launcher_log
from hybridkv.launch.process.processes import ProcessTree
from hybridkv.roles import ENGINE_ROLES

# Shared memory, CUDA IPC and RDMA would all get past the link.
_TRANSPORTS = {"cpu": "self,tcp", "cuda": "self,tcp,cuda_copy"}


class PairAcross(Deployment):
    """The pair that `launch_across` gives. Its URLs outlast a restart, and bypass the `link`."""

    def __init__(self, plan: PairPlan, log_dir: Path, link: Link, progress: Progress) -> None:
        super().__init__({}, plan.served_model_name, secrets.token_urlsafe(32))
        self.plan, self.link = plan, link
        self._log_dir, self._progress = log_dir, progress
        self._hosts = {"prefill": link.prefill, "decode": link.decode}
        self._urls = {
            role: host.forward(plan._ports[role].number, LOOPBACK)
            for role, host in self._hosts.items()
        }
        self.prefill_url, self.decode_url = self._urls["prefill"], self._urls["decode"]
        self._running: dict[str, Pair] = {}
        self._prepared: dict[str, Pair] = {}
        self._trees: list[ProcessTree] = []
        self._folders: set[Path] = set()
        self._stop = threading.Event()
        self.starts: Counter[str] = Counter()

    def raise_if_dead(self) -> None:
        """An engine that `kill` ended does not count."""
        for role, side in list(self._running.items()):
            try:
                side.raise_if_dead()
            except EngineError:
                if self._running.get(role) is side:
                    raise

    def firings(self) -> int:
        return sum(map(count_firings, self._folders))

    def processes(self, role: str) -> list[psutil.Process]:
        server = psutil.Process(self._running[role].pids[role])
        return [server, *server.children(recursive=True)]

    def kill(self, role: str) -> None:
        """SIGKILL to all of an engine's processes. Returns once they are gone."""
        self.raise_if_dead()
        processes = self.processes(role)
        side = self._running.pop(role)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                # The tracker serves no request, and clears /dev/shm after the others.
                if "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):
                    process.kill()
        side._tree.close()

    def prepare(self, role: str) -> None:
        """On the CPU, begins to import vLLM for the engine's next start. No model is read yet."""
        if role not in self._prepared:
            self._prepared[role] = side = self._next_side(role)
            side._import_early(self._progress)

    def start(self, role: str) -> None:
        """Starts an engine, with the same command and ports each time. Each log is kept apart."""
        side = self._prepared.pop(role, None) or self._next_side(role)
        self.starts[role] += 1
        self.endpoints[role] = side.endpoints[role]
        side._start(self._progress)
        self._running[role] = side

    def _next_side(self, role: str) -> Pair:
        folder = self._log_dir
        if self.starts[role]:
            folder /= f"{role}-start-{self.starts[role] + 1}"
            folder.mkdir(exist_ok=True)
        self._folders.add(folder)
        tree = ProcessTree(_launcher_log(folder), prefix=self._hosts[role].prefix)
        self._trees.append(tree)
        side = Pair(self._plan_of(role), folder, tree, self._stop)
        side.probe_token = self.probe_token
        side.endpoints[role] = replace(side.endpoints[role], url=self._urls[role])
        return side

    def _plan_of(self, role: str) -> PairPlan:
        plan, host = self.plan, self._hosts[role]
        network = {"UCX_NET_DEVICES": host.interface, "UCX_TLS": _TRANSPORTS[plan.device]}
        # The hosts have no route out, so each call to the Hugging Face Hub would time out.
        network["HF_HUB_OFFLINE"] = "1"
        engine, ports = plan._engines[role], dict(plan._ports)
        # The other side's channel moves too, since D is confined to P's.
        for side, its_host in self._hosts.items():
            channel = f"{side} side channel"
            ports[channel] = replace(ports[channel], host=its_host.ipv4)
        return replace(
            plan,
            _engines={role: replace(engine, env={**engine.env, **network})},
            _ports=ports,
        )

    def _start_both(self) -> None:
        # vLLM sizes its cache by watching free memory, so engines on one GPU start in turn.
        with ThreadPoolExecutor(1 if self.plan.shares_gpus else 2) as pool:
            try:
                for started in as_completed(pool.submit(self.start, role) for role in ENGINE_ROLES):
                    started.result()
            except BaseException:
                self._stop.set()
                raise

    def _close(self) -> None:
        with ThreadPoolExecutor() as pool:
            list(pool.map(ProcessTree.close, self._trees))


def check_fits_two_hosts(plan: PairPlan) -> None:
    if plan.config.engines != list(ENGINE_ROLES) or plan.config.router:
        raise UsageError("Two hosts take one prefill engine and one decode engine, and no router.")
    if any(engine.uses_mooncake for engine in plan._engines.values()):
        raise UsageError("Mooncake cannot be launched across two hosts of hybridkv's own making.")
    if any(port.host != LOOPBACK for port in plan._ports.values()):
        raise UsageError("Each engine gets a host of its own here, so it takes no --host.")


@contextmanager
def launch_across(
    plan: PairPlan, log_dir: str | os.PathLike[str], progress: Progress | None = None
) -> Iterator[PairAcross]:
    """Like `launch_pair`, on two hosts. Raises `NoNamespaces` if this machine cannot make them."""
    progress = progress or (lambda _: None)
    log_dir = Path(log_dir).absolute()
    check_fits_two_hosts(plan)
    plan.check_connector(progress)
    with ExitStack() as stack:
        _claim_log_dir(log_dir, stack)
        link = stack.enter_context(two_hosts())
        _build_toy(plan.config.model, progress)
        pair = PairAcross(plan, log_dir, link, progress)
        stack.callback(pair._close)
        pair._start_both()
        yield pair
