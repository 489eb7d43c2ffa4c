"""Puts torch functions in the place of vLLM's Triton kernels, or of the functions that launch them.

A replacement names the arguments that it implements, by vLLM's names. A call that sets any other
goes to vLLM's own code under the interpreter, so an option is never dropped silently. A parameter
with a default is one that vLLM need not have.
"""

import functools
import inspect
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from vllm.logger import init_logger
from vllm.triton_utils.dispatcher import register_kernels

from hybridkv.compat.differences import renamed_parameters
from hybridkv.host.limits import CANNOT_RUN

logger = init_logger("vllm.hybridkv.host")

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Replacement:
    function: Callable[..., Any]
    # Arguments that cannot change the result: tile sizes, scratch space, strides of given tensors.
    ignoring: tuple[str, ...] = ()
    # Arguments that the function implements for one value only.
    assuming: Mapping[str, Any] = field(default_factory=dict)
    # Arguments that it implements for the listed values.
    only: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    # The original is C++ or insists on a GPU, so the interpreter is no alternative.
    always: bool = False


_ANY = "*"
REPLACEMENTS: dict[str, Replacement] = {}
_installed: set[str] = set()


def replaces(
    target: str,
    ignoring: str = "",
    assuming: Mapping[str, Any] | None = None,
    only: Mapping[str, tuple[Any, ...]] | None = None,
    always: bool = False,
) -> Callable[[Function], Function]:
    """Register a replacement for `target`. One that has a `grid` parameter gets the launch grid."""

    def register(function: Function) -> Function:
        ignored = tuple(ignoring.split())
        REPLACEMENTS[target] = Replacement(function, ignored, assuming or {}, only or {}, always)
        return function

    return register


def declines(target: str, answer: Any) -> None:
    """Make an optional fast path give `answer` to any call, so that vLLM takes its plain one."""
    replaces(target, ignoring=_ANY, always=True)(lambda: answer)


class Dispatcher:
    """Called like the function that it replaces, or launched like the kernel: `kernel[grid]()`."""

    def __init__(self, target: str) -> None:
        self._target = target
        self._original = pkgutil.resolve_name(target)
        replacement = REPLACEMENTS[target]
        self._function = replacement.function
        self._ignoring = frozenset((*replacement.ignoring, *replacement.only))
        self._only, self._always = replacement.only, replacement.always
        self._renamed = renamed_parameters(target)
        parameters = self._by_newest_names(
            inspect.signature(_python_function(self._original)).parameters
        )
        self._names = tuple(parameters)
        self._wanted = frozenset(
            name
            for name, ours in inspect.signature(self._function).parameters.items()
            if name in parameters or ours.default is ours.empty
        )
        self._defaults = {n: p.default for n, p in parameters.items() if p.default is not p.empty}
        self._neutral = {**self._defaults, **replacement.assuming}
        self._fits = self._wanted <= {*self._names, "grid"}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._dispatch(None, *args, **kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self._dispatch, grid)

    def _dispatch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        by_position = dict(zip(self._names, args, strict=False))
        arguments = {**self._defaults, **by_position, **self._by_newest_names(kwargs)}
        reason = self._unsupported(arguments)
        if reason is None:
            arguments["grid"] = grid
            return self._function(**{name: arguments[name] for name in self._wanted})
        if self._always:
            raise NotImplementedError(f"{CANNOT_RUN} {self._target}: {reason}.")
        logger.warning_once("%s runs under Triton's interpreter: %s.", self._target, reason)
        return (self._original if grid is None else self._original[grid])(*args, **kwargs)

    def _by_newest_names(self, named: Mapping[str, Any]) -> dict[str, Any]:
        return {self._renamed.get(name, name): value for name, value in named.items()}

    def _unsupported(self, arguments: dict[str, Any]) -> str | None:
        if not self._fits:
            return "its parameters have changed in this vLLM"
        for name, values in self._only.items():
            if arguments.get(name) not in values:
                return f"the torch version does not cover {name}={arguments.get(name)!r}"
        for name, value in arguments.items():
            if name in self._wanted or name in self._ignoring or _ANY in self._ignoring:
                continue
            neutral = self._neutral.get(name)
            if value is not neutral and not (isinstance(value, int | float) and value == neutral):
                return f"the torch version does not cover {name}"
        return None


def _python_function(original: Any) -> Any:
    """The plain function beneath vLLM's warm-up wrapper, or beneath Triton's decorators."""
    if launcher := getattr(original, "_dispatch_fn", None):
        return launcher
    while hasattr(original, "fn"):
        original = original.fn
    return original


def _is_of_an_unused_model(target: str) -> bool:
    """Looking up a kernel in a model's package imports the whole model, which takes seconds.

    So does one in FlashInfer, whose modules a layer imports as it is built.
    """
    model = re.match(r"vllm\.(model_executor\.)?models\.\w+|flashinfer\.\w+", target)
    return model is not None and model[0] not in sys.modules


def install(everything: bool = True) -> None:
    """Replace the kernels, or only those that cannot be interpreted, wherever they are imported.

    A model's own kernels wait for a call that follows the model's import.
    """
    dispatchers = {}
    for target, replacement in REPLACEMENTS.items():
        if target in _installed or not (everything or replacement.always):
            continue
        if _is_of_an_unused_model(target):
            continue
        _installed.add(target)
        try:
            dispatchers[target] = Dispatcher(target)
        except (ImportError, AttributeError):
            logger.warning("This vLLM has no %s, so its successor will be interpreted.", target)
    if not dispatchers:
        return
    with warnings.catch_warnings():
        # vLLM looks through every module for references, and so touches deprecated objects.
        warnings.simplefilter("ignore")
        register_kernels(dispatchers)
