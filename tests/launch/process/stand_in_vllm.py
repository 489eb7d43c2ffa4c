"""Plays vLLM's entry point and its choice of a start method. STAND_IN_OPENS_CUDA says when."""

import ctypes
import multiprocessing
import os
import sys
import time
from pathlib import Path

opens = os.environ.get("STAND_IN_OPENS_CUDA", "never")
driver = ctypes.CDLL(os.environ["STAND_IN_DRIVER"])
os.environ["STAND_IN_IMPORTED_BY"] = str(os.getpid())

if opens == "on import":
    driver.cuInit(0)
if opens == "and fails":
    raise RuntimeError("no such device")
if opens == "and hangs":
    time.sleep(60)


def cuda_is_initialized():
    return opens == "on import, by torch"


def get_mp_context():
    method = os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    return multiprocessing.get_context("spawn" if cuda_is_initialized() else method)


def main():
    if "--version" in sys.argv:
        sys.exit(0)
    print("starting", flush=True)
    time.sleep(float(os.environ.get("STAND_IN_DELAY", 0)))
    if opens == "while starting":
        driver.cuInit(0)
    os.environ["STAND_IN_STARTS_CORES_BY"] = get_mp_context().get_start_method()
    exec(Path(sys.argv[0]).read_text(), {})
