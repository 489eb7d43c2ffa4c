"""Runs all that needs only torch, Triton and a GPU: the tests, and then the digest's benchmark.

It needs no vLLM, no NIXL, no network and no install of hybridkv. Other arguments go to pytest.
"""

import argparse
import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTS = ("tests/gpu", "tests/probe/test_orderings.py", "tests/compare/test_history.py")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument(
        "--cpu-stands-in",
        action="store_true",
        help="rehearse on the CPU, under Triton's interpreter, which says nothing of a GPU",
    )
    rehearses = parser.parse_known_args()[0].cpu_stands_in
    os.chdir(ROOT)
    sys.path[:0] = [str(ROOT), str(ROOT / "checks")]
    # Hiding them makes this the same run on a machine that has them.
    sys.modules.update(dict.fromkeys(("vllm", "nixl", "numba")))
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.environ["TRITON_INTERPRET"] = "1" if rehearses else "0"
    if rehearses:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    import pytest
    import torch

    if not rehearses and not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU. --cpu-stands-in rehearses without one.")
    options = ["-m", "gpu", "-p", "xdist", "-p", "no:cacheprovider", "--durations=5"]
    status = pytest.main([*TESTS, *options, *sys.argv[1:]])

    if not rehearses:
        # The benchmark times vLLM's checksum too, where there is one.
        del sys.modules["vllm"]
    from benchmarks import gpu_digest

    gpu_digest.run(torch.device("cpu" if rehearses else "cuda:0"))
    return status


if __name__ == "__main__":
    sys.exit(main())
