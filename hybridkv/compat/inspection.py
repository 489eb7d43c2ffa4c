"""Holds a vLLM to the contract: by its source, which imports nothing, or as a process has it."""

import ast
import functools
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path

from hybridkv.compat.contract import FEATURES
from hybridkv.compat.pieces import Inspector, Piece, problems_of
from hybridkv.compat.releases import INSTALL_HINT, SUPPORTED_TEXT
from hybridkv.errors import EngineError

_SHOWN_PROBLEMS = 3
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Definition = tuple[str, ast.AST]
"""A node, with the module that it stands in."""


class MissingInternals(EngineError):
    """This vLLM lacks what a feature needs."""

    def __init__(self, feature: str, problems: list[str]) -> None:
        shown = problems[:_SHOWN_PROBLEMS]
        if hidden := len(problems) - len(shown):
            shown.append(f"and {hidden} more")
        super().__init__(
            f"{FEATURES[feature].title} needs internals that this vLLM lacks: {'; '.join(shown)}.",
            f"hybridkv works with vLLM {SUPPORTED_TEXT}. {INSTALL_HINT}",
        )


def problems(feature: str, inspector: Inspector | None = None) -> list[str]:
    """What vLLM lacks for a feature. By default, the installed source is read."""
    inspector = inspector or installed_source().problem
    found = (problems_of(need, inspector) for need in FEATURES[feature].needs)
    return list(dict.fromkeys(line for lines in found for line in lines))


def require(*features: str, inspector: Inspector | None = None) -> None:
    for feature in dict.fromkeys(features):
        if found := problems(feature, inspector):
            raise MissingInternals(feature, found)


def as_loaded(piece: Piece) -> str | None:
    """Inspects the objects in this process, which a plugin may have changed.

    It passes over a module that is not loaded, since importing a worker's opens the GPU. Nor can it
    see the attributes of instances.
    """
    is_attribute = piece.parameters is None and "." in piece.name
    if is_attribute or not piece.name or piece.module not in sys.modules:
        return None
    try:
        found = getattr(*piece.resolve())
    except AttributeError:
        return piece.absence
    if piece.parameters is None:
        return None
    if not callable(found):
        return piece.absence
    given = list(inspect.signature(found).parameters.values())
    if inspect.unwrap(found).__module__.startswith("vllm."):
        return piece.misfit(given)
    # A plugin's wrapper names its parameters as it likes, and may take anything.
    if any(one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in given):
        return None
    names = ["self", *piece.by_position] if "." in piece.name else piece.by_position
    renamed = [one.replace(name=name) for one, name in zip(given, names, strict=False)]
    return piece.misfit([*renamed, *given[len(renamed) :]])


def in_source_or_as_loaded(piece: Piece) -> str | None:
    return installed_source().problem(piece) or as_loaded(piece)


@functools.cache
def installed_source() -> "Source":
    spec = importlib.util.find_spec("vllm")
    if spec is None or not spec.origin:
        raise EngineError("Python cannot find the vllm package.", INSTALL_HINT)
    return Source(Path(spec.origin).parents[1])


class Source:
    """vLLM's files under `root`. Importing them would take seconds, and would claim a GPU."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._modules: dict[str, ast.Module | None] = {}
        self._attributes: dict[ast.ClassDef, dict[str, ast.AST]] = {}

    def problem(self, piece: Piece) -> str | None:
        if (found := self.find(piece)) is None:
            return piece.absence
        _, node = found
        return piece.misfit(list(_parameters(node.args))) if isinstance(node, _Function) else None

    def find(self, piece: Piece) -> _Definition | None:
        if not piece.name:
            return None if (tree := self.module(piece.module)) is None else (piece.module, tree)
        name, _, member = piece.name.partition(".")
        found = self._in_module(piece.module, name)
        return self._in_class(found, member) if found and member else found

    def path(self, module: str) -> Path:
        stem = self._root / module.replace(".", "/")
        return stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")

    def module(self, name: str) -> ast.Module | None:
        if name not in self._modules:
            try:
                self._modules[name] = ast.parse(self.path(name).read_bytes())
            except FileNotFoundError:
                self._modules[name] = None
            except (OSError, SyntaxError) as error:
                raise EngineError(f"Cannot read vLLM's {self.path(name)}: {error}.") from None
        return self._modules[name]

    def _in_module(
        self, module: str, name: str, seen: frozenset[str] = frozenset()
    ) -> _Definition | None:
        tree = self.module(module)
        if tree is None or module in seen:
            return None
        # As when the module runs, the last statement that binds a name decides.
        for node in reversed(list(_statements(tree))):
            if name in _bound_by(node):
                return module, node
            if isinstance(node, ast.ImportFrom) and (
                found := self._imported(module, node, name, seen | {module})
            ):
                return found
        return None

    def _imported(
        self, module: str, node: ast.ImportFrom, name: str, seen: frozenset[str]
    ) -> _Definition | None:
        is_package = self.path(module).name == "__init__.py"
        package = module if is_package else module.rpartition(".")[0]
        origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        is_vllms = origin.partition(".")[0] == "vllm"
        for alias in node.names:
            if alias.name == "*" and is_vllms:
                return self._in_module(origin, name, seen)
            if (alias.asname or alias.name) == name:
                return self._in_module(origin, alias.name, seen) if is_vllms else (module, node)
        return None

    def _in_class(self, owner: _Definition, member: str) -> _Definition | None:
        module, node = owner
        if not isinstance(node, ast.ClassDef):
            return None
        for statement in reversed(list(_statements(node))):
            if member in _bound_by(statement):
                return module, statement
        if node not in self._attributes:
            self._attributes[node] = dict(_instance_attributes(node))
        if member in self._attributes[node]:
            return module, self._attributes[node][member]
        for base in node.bases:
            parent = self._in_module(module, ast.unparse(base).partition("[")[0])
            if parent and parent != owner and (found := self._in_class(parent, member)):
                return found
        return None


def _statements(scope: ast.AST) -> Iterator[ast.stmt]:
    """Those of one scope, also inside its `if`, `try` and `with` blocks."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.stmt):
            yield node
        if isinstance(node, ast.stmt | ast.ExceptHandler) and not isinstance(
            node, _Function | ast.ClassDef
        ):
            yield from _statements(node)


def _targets(node: ast.stmt) -> Iterator[ast.expr]:
    if isinstance(node, ast.AnnAssign):
        yield node.target
    elif isinstance(node, ast.Assign):
        for target in node.targets:
            yield from target.elts if isinstance(target, ast.Tuple) else [target]


def _bound_by(node: ast.stmt) -> list[str]:
    if isinstance(node, _Function | ast.ClassDef):
        return [node.name]
    return [target.id for target in _targets(node) if isinstance(target, ast.Name)]


def _instance_attributes(owner: ast.ClassDef) -> Iterator[tuple[str, ast.AST]]:
    methods = (node for node in owner.body if isinstance(node, _Function))
    for statement in (node for method in methods for node in _statements(method)):
        for target in _targets(statement):
            if isinstance(target, ast.Attribute) and getattr(target.value, "id", "") == "self":
                yield target.attr, target


def _parameters(arguments: ast.arguments) -> Iterator[inspect.Parameter]:
    make = inspect.Parameter
    by_position = [*arguments.posonlyargs, *arguments.args]
    required = len(by_position) - len(arguments.defaults)
    for index, one in enumerate(by_position):
        default = make.empty if index < required else None
        yield make(one.arg, make.POSITIONAL_OR_KEYWORD, default=default)
    for one, value in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        yield make(one.arg, make.KEYWORD_ONLY, default=make.empty if value is None else None)
