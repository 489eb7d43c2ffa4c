"""Every change that the host platform makes to Triton, so that its interpreter can run vLLM."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, ReduceOps, TensorHandle


def patch_triton() -> None:
    _skip_autotuning()
    _wrap_launches()
    _count_loops_in_tensors()
    _compute_in_bfloat16()


def _skip_autotuning() -> None:
    """The autotuner times candidates with CUDA events. Given one, it times nothing."""
    prune = Autotuner.prune_configs
    Autotuner.prune_configs = lambda self, kwargs: prune(self, kwargs)[:1]


def _wrap_launches() -> None:
    launch = GridExecutor.__call__

    def launch_like_a_gpu(self: Any, *args: Any, **kwargs: Any) -> None:
        _look_up_aliases_late(self.fn.__globals__)
        if callable(grid := self.grid):
            # causal_conv1d's grid callback edits the dict that the kernel is then called with.
            self.grid = lambda arguments: grid(dict(arguments))
        try:
            # Masked lanes divide by zero and overflow as a matter of course.
            with np.errstate(all="ignore"):
                launch(self, *args, **kwargs)
        finally:
            self.grid = grid

    GridExecutor.__call__ = launch_like_a_gpu


def _look_up_aliases_late(names: dict[str, Any]) -> None:
    """The interpreter swaps `tl.exp` during a launch, which an alias `exp = tl.exp` would miss."""
    for name in ("exp", "exp2", "log", "log2", "gather"):
        if name in names and names[name] is getattr(tl, name):
            names[name] = lambda *args, _name=name, **named: getattr(tl, _name)(*args, **named)


def _count_loops_in_tensors() -> None:
    """A compiled `tl.range` yields tensors, and the top-k kernel calls `.to` on one."""
    patch_language = interpreter._patch_lang_core

    def patch_language_and_range(language: Any, scope: Any) -> None:
        patch_language(language, scope)
        integers = language.range
        scope.set_attr(
            language,
            "range",
            lambda *args, **kwargs: map(interpreter._implicit_cvt, integers(*args, **kwargs)),
        )

    interpreter._patch_lang_core = patch_language_and_range
    # A compiled `range` yields tensors too, and the delta rule's kernel relies on that.
    with contextlib.suppress(ImportError):
        from vllm.third_party.flash_linear_attention.ops import chunk_delta_h

        vars(chunk_delta_h)["range"] = lambda *args: map(interpreter._implicit_cvt, range(*args))


def _compute_in_bfloat16() -> None:
    """The interpreter holds bfloat16 as uint16, and would add and multiply it as integers.

    Each operation now runs in float32 and rounds to the nearest bfloat16, as a GPU's does.
    """
    for name in ("unary_op", "binary_op", "ternary_op", "create_fma"):
        setattr(InterpreterBuilder, name, _through_float32(getattr(InterpreterBuilder, name)))
    dot, cast, total = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl, ReduceOps.sum

    def cast_rounding(self: Any, source: TensorHandle, target: Any) -> TensorHandle:
        if target.scalar == tl.bfloat16:
            return _narrow(_widen(source))
        return cast(self, _widen(source), target)

    def sum_widened(self: Any, values: Any) -> Any:
        if values.dtype != tl.bfloat16:
            return total(self, values)
        return total(self, values.to(tl.float32)).to(tl.bfloat16)

    InterpreterBuilder.cast_impl = cast_rounding
    InterpreterBuilder.create_dot = lambda self, *args: dot(self, *map(_widen, args))
    InterpreterBuilder.get_bf16 = lambda self, value: _narrow(self.get_fp32(value))
    ReduceOps.sum = sum_widened


def _through_float32(operation: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    def widened(self: Any, *args: Any) -> TensorHandle:
        if not any(map(_is_bfloat16, args)):
            return operation(self, *args)
        result = operation(self, *map(_widen, args))
        return result if result.data.dtype == np.bool_ else _narrow(result)

    return widened


def _is_bfloat16(value: Any) -> bool:
    # A comparison's result keeps the type of its operands, but holds booleans.
    return (
        isinstance(value, TensorHandle)
        and value.data.dtype == np.uint16
        and value.dtype.scalar == tl.bfloat16
    )


def _widen(value: Any) -> Any:
    if not _is_bfloat16(value):
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(value: TensorHandle) -> TensorHandle:
    rounded = torch.from_numpy(np.array(value.data, dtype=np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
