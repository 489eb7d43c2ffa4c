"""The one way in which the probe's code runs inside vLLM's own calls.

The probe runs in users' engines, on releases that nobody has tested it with. So the first error
in a hook switches it off in that process, and vLLM's call goes on as if there were no probe.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

# The logger is a child of vLLM's, so that the engine's log shows its messages.
logger = logging.getLogger("vllm.hybridkv.probe")

SWITCHED_OFF = "it switched itself off"

Hook = Callable[..., Any]
Result = TypeVar("Result")


class Refusal(Exception):
    """The probe cannot do what it was asked. The message says why."""


class Guard:
    def __init__(self) -> None:
        self.problem: str | None = None
        """Why the probe is off. It stays off until the engine is restarted."""

    def refuse_if_off(self) -> None:
        """What was recorded since the error has holes, so no check may be given any of it."""
        if self.problem:
            raise Refusal(f"{SWITCHED_OFF} after {self.problem}")

    def run(self, place: str, action: Callable[[], Result]) -> Result | None:
        """The result of `action`, or None if it fails or the probe is off."""
        if self.problem:
            return None
        return self._attempt(place, action, (), {})

    def wrap(
        self,
        owner: Any,
        name: str,
        *,
        before: Hook | None = None,
        after: Hook | None = None,
        skip_if: Hook | None = None,
        even_when_off: bool = False,
        lists_iterators: bool = False,
    ) -> Callable[[], None]:
        """Hooks the method `owner.name`, and returns the function that unhooks it.

        `before` is given the call's arguments. `after` is given the result and then the arguments,
        and whatever it returns but None takes the result's place. The method itself is called once
        whatever they do, and its own errors remain vLLM's. Only `skip_if`, by returning true, makes
        the call return None instead. A hook that reads an argument which may be an iterator needs
        `lists_iterators`, or it would leave nothing for vLLM.
        """
        original, place = getattr(owner, name), f"its hook on {name}"

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if lists_iterators:
                args = tuple(map(_rereadable, args))
                kwargs = {key: _rereadable(value) for key, value in kwargs.items()}
            if skip_if and not self.problem and self._attempt(place, skip_if, args, kwargs):
                return None
            if before and (even_when_off or not self.problem):
                self._attempt(place, before, args, kwargs)
            result = original(*args, **kwargs)
            if after and (even_when_off or not self.problem):
                changed = self._attempt(place, after, (result, *args), kwargs)
                return result if changed is None else changed
            return result

        setattr(owner, name, hooked)
        return lambda: setattr(owner, name, original)

    def _attempt(
        self, place: str, action: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        try:
            return action(*args, **kwargs)
        except Exception as error:
            if self.problem is None:
                self.problem = f"an error in {place} ({type(error).__name__}: {error})"
                logger.exception(
                    "The hybridkv probe is off after %s. The engine goes on serving", self.problem
                )
            return None


def _rereadable(value: object) -> object:
    return list(value) if isinstance(value, Iterator) else value


guard = Guard()
"""The one guard of this process. At TP 1 the scheduler and the worker share it."""
