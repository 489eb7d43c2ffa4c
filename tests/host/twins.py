"""Runs one case under vLLM's Triton kernels and under their torch versions, and compares.

Import this only inside an `on_host` test.
"""

import itertools
import pkgutil

import torch

from hybridkv.compat.inspection import installed_source
from hybridkv.compat.pieces import Piece
from tests.host.forking import use_torch_kernels

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2**-8, torch.bfloat16: 2**-6}


def vllm(name):
    """Looked up on every call, so that it finds a replacement once one is installed."""
    return pkgutil.resolve_name(f"vllm.{name}")


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def starts_of(*lengths):
    return ints(0, *itertools.accumulate(lengths))


def assert_twins(case, exact=(), **axes):
    """`case` returns named tensors, and is run for every combination of `axes`.

    Floats must agree within their type's tolerance, relative to the tensor's scale, with NaN in
    the same places. Integers, and the tensors named in `exact`, must be equal.
    """
    settings = [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())]

    def run_all():
        results = []
        for seed, setting in enumerate(settings):
            torch.manual_seed(seed)
            results.append(case(**setting))
        return results

    originals = run_all()
    use_torch_kernels()
    twins = run_all()
    for setting, expected, actual in zip(settings, originals, twins, strict=True):
        assert expected.keys() == actual.keys()
        for name, original in expected.items():
            relative = absolute = 0
            finite = original[original.isfinite()]
            if original.is_floating_point() and name not in exact and len(finite):
                relative = TOLERANCES[setting.get("dtype", torch.float32)]
                absolute = relative * float(finite.float().std())
            torch.testing.assert_close(
                actual[name],
                original,
                rtol=relative,
                atol=absolute,
                equal_nan=True,
                msg=lambda text, where=(name, setting): f"{where}: {text}",
            )
    return twins


def if_taken(function, **options):
    """The options that this release's function has."""
    module, _, name = f"vllm.{function}".rpartition(".")
    piece = Piece(module, name, (*(f"{option}=" for option in options), "*args"))
    return {} if installed_source().problem(piece) else options
