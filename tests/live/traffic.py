"""Ordinary clients of a router, and a watch beside them."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import httpx

from hybridkv_checks.live import LiveRun, Sampling
from hybridkv_checks.report.records import Report


def prompt_of(length, seed):
    return random.Random(f"{length}/{seed}").choices(range(20, 200), k=length)


def send(pair, bodies, in_flight=4):
    """Returns each request's choices."""
    common = {"model": pair.served_model_name, "max_tokens": 2, "temperature": 0}
    options = {"base_url": pair.router_url, "trust_env": False, "verify": False, "timeout": 100}
    with httpx.Client(**options) as http, ThreadPoolExecutor(in_flight) as pool:
        replies = pool.map(lambda body: http.post("/v1/completions", json=common | body), bodies)
        return [reply.raise_for_status().json()["choices"] for reply in replies]


@dataclass
class Watched:
    report: Report | None = None


@contextmanager
def watched(deployment, share=1.0):
    """The block runs under a watch, whose report is there afterwards."""
    started, result = threading.Event(), Watched()
    run = LiveRun(deployment, Sampling(share=share, duration=3600), lambda _: started.set())
    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(run.watch)
        watching.add_done_callback(lambda _: started.set())
        started.wait()
        try:
            yield result
        finally:
            run.finish()
            watching.result()
    result.report = run.report()
