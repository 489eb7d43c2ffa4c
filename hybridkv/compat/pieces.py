"""A piece of vLLM that hybridkv relies on, and what it takes for vLLM's own to fit it."""

import inspect
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

_Parameter = inspect.Parameter
_BY_POSITION = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Piece:
    """A name in a module of vLLM, written as one of these:

    Class.field           It is there: a class, a constant, or an attribute of each instance.
    function(a, b)        It has exactly these parameters, since ours takes its place.
    function(a, b=, ...)  We call it with `a` by position and `b` by name. Others have defaults.
    function(a, *args)    We pass on whatever else it takes.
    """

    module: str
    name: str
    parameters: tuple[str, ...] | None

    @classmethod
    def parse(cls, module: str, text: str) -> "Piece":
        name, bracket, inner = text.removesuffix(")").partition("(")
        return cls(module, name, tuple(inner.replace(",", " ").split()) if bracket else None)

    def __str__(self) -> str:
        return f"{self.module}.{self.name}".removesuffix(".")

    @property
    def by_position(self) -> list[str]:
        return [word for word in self.parameters or () if word.isidentifier()]

    @property
    def absence(self) -> str:
        return f"{self} is missing"

    def misfit(self, given: Sequence[inspect.Parameter]) -> str | None:
        """What is wrong with a function of these parameters, if anything."""
        given = [one for one in given if one.name not in ("self", "cls")]
        if self.parameters is None or _fits(self.parameters, self.by_position, given):
            return None
        actual = ", ".join(one.name for one in given)
        return f"{self} takes ({actual}), and hybridkv expects ({', '.join(self.parameters)})"

    def resolve(self) -> tuple[Any, str]:
        """Imports the module. Returns the piece's owner, and its name there."""
        owner, _, member = self.name.rpartition(".")
        return pkgutil.resolve_name(f"{self.module}:{owner}"), member


class Either(NamedTuple):
    """What differs between releases. Each form is a set of pieces, and the newest comes first."""

    forms: tuple[tuple[Piece, ...], ...]


Need = Piece | Either
Inspector = Callable[[Piece], str | None]
"""Says what is wrong with a piece in some vLLM, or None if it fits."""


def problems_of(need: Need, inspector: Inspector) -> list[str]:
    """Where no form fits, those of the form that comes closest."""
    forms = need.forms if isinstance(need, Either) else ((need,),)
    absences = {piece.absence for form in forms for piece in form}
    by_form = (list(filter(None, map(inspector, form))) for form in forms)
    # A form whose pieces have changed is closer than one whose pieces are gone.
    return min(by_form, key=lambda found: (len(absences.intersection(found)), len(found)))


def pieces_of(need: Need) -> list[Piece]:
    return [piece for form in need.forms for piece in form] if isinstance(need, Either) else [need]


def _fits(expected: Sequence[str], by_position: list[str], given: list[inspect.Parameter]) -> bool:
    by_name = {word.removesuffix("=") for word in expected if word.endswith("=")}
    leading, rest = given[: len(by_position)], given[len(by_position) :]
    if [one.name for one in leading if one.kind in _BY_POSITION] != by_position:
        return False
    if not by_name <= {one.name for one in rest}:
        return False
    others = [one for one in rest if one.name not in by_name and one.kind not in _VARIADIC]
    if "*args" in expected:
        return True
    if "..." in expected:
        return all(one.default is not one.empty for one in others)
    return not others
