"""The contract against the installed vLLM's source: whole, and with each piece taken or changed."""

import ast
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

import hybridkv
from hybridkv.compat.contract import FEATURES
from hybridkv.compat.inspection import (
    MissingInternals,
    Source,
    as_loaded,
    installed_source,
    problems,
    require,
)
from hybridkv.compat.pieces import Piece, pieces_of
from hybridkv.faults import FAULTS

pytestmark = pytest.mark.every_release

PIECES = {
    name: [piece for need in feature.needs for piece in pieces_of(need)]
    for name, feature in FEATURES.items()
}
ALL_PIECES = list(dict.fromkeys(piece for pieces in PIECES.values() for piece in pieces))
SOURCES = {path: ast.parse(path.read_text()) for path in Path(hybridkv.__path__[0]).rglob("*.py")}
NAME_FIELDS = {ast.Name: "id", ast.Attribute: "attr", ast.alias: "name"}


def broken_features():
    return {name: found for name in FEATURES if (found := problems(name))}


def pieces_in_use(feature):
    """Those of the form that this release has."""
    fits = lambda piece: installed_source().problem(piece) is None  # noqa: E731
    for need in FEATURES[feature].needs:
        forms = getattr(need, "forms", [[need]])
        yield from next(form for form in forms if all(map(fits, form)))


@contextmanager
def taken_away(piece):
    """Renames each definition that would answer to the piece's name, a base class's too."""
    source, undo = installed_source(), []
    name = piece.name.rpartition(".")[2]
    while found := source.find(piece):
        module, definition = found
        if isinstance(definition, ast.Module):
            source._modules[module] = None
            undo.append(lambda m=module, d=definition: source._modules.update({m: d}))
            continue
        nodes = [definition] if hasattr(definition, "name") else ast.walk(definition)
        for node in nodes:
            field = NAME_FIELDS.get(type(node), "name")
            if getattr(node, field, None) == name:
                setattr(node, field, f"{name}_renamed")
                undo.append(lambda n=node, f=field: setattr(n, f, name))
        source._attributes.clear()
    yield
    for step in undo:
        step()
    source._attributes.clear()


def test_the_installed_vllm_has_all_that_every_feature_needs():
    assert broken_features() == {}


@pytest.mark.slow
@pytest.mark.parametrize("feature", FEATURES)
def test_each_piece_that_is_taken_away_is_named(feature):
    for piece in list(pieces_in_use(feature)):
        with taken_away(piece), pytest.raises(MissingInternals) as refusal:
            require(feature)
        assert refusal.value.message.startswith(FEATURES[feature].title)
        assert "is missing" in refusal.value.message
    assert problems(feature) == []


@pytest.mark.slow
@pytest.mark.parametrize("feature", FEATURES)
def test_each_signature_that_is_changed_is_named(feature):
    for piece in list(pieces_in_use(feature)):
        if piece.parameters in (None, ("*args",)):
            continue
        _, function = installed_source().find(piece)
        arguments = function.args
        before = arguments.args, arguments.kwonlyargs
        # Every parameter gets another name, and a new one comes first.
        arguments.args = [ast.arg("stream"), *(ast.arg(f"{one.arg}_2") for one in before[0])]
        arguments.kwonlyargs = [ast.arg(f"{one.arg}_2") for one in before[1]]
        try:
            assert any(f"{piece} takes (stream" in line for line in problems(feature)), piece
        finally:
            arguments.args, arguments.kwonlyargs = before


@pytest.mark.parametrize(
    ("module", "name", "lost"),
    [
        ("vllm.v1.core.sched.scheduler", "Scheduler._connector_finished", {"watch"}),
        ("vllm.v1.core.block_pool", "BlockPool.unpin_blocks", {"scan-tables"}),
        ("vllm.v1.engine.core", "EngineCore._initialize_kv_caches", {"planner"}),
        ("vllm.v1.core.sched.scheduler", "Scheduler._free_request_blocks", {"block-leak"}),
        ("vllm.config.kv_transfer", "KVCacheAccess", {"connector"}),
    ],
)
def test_a_missing_piece_costs_one_feature(module, name, lost):
    with taken_away(Piece.parse(module, name)):
        assert broken_features() == {feature: [f"{module}.{name} is missing"] for feature in lost}


@pytest.mark.parametrize(
    ("expected", "definition", "fits"),
    [
        ("a, b", "a, b=1", True),
        ("a, b", "a, b, c=1", False),
        ("a, b", "b, a", False),
        ("a, b", "a, *, b", False),
        ("a, ...", "a, b=1", True),
        ("a, ...", "a, b", False),
        ("a, c=, ...", "a, b=1, *, c=2", True),
        ("a, c=, ...", "a, b=1", False),
        ("a, *args", "a, b, *, c", True),
        ("a, *args", "b, a", False),
    ],
)
def test_the_notation_of_signatures(expected, definition, fits, tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").write_text("from .moved import Child as Kind")
    (tmp_path / "vllm/moved.py").write_text(
        f"class Base:\n    def step(self, {definition}): ...\nclass Child(Base): ..."
    )
    problem = Source(tmp_path).problem(Piece.parse("vllm", f"Kind.step({expected})"))
    assert (problem is None) == fits


@pytest.mark.parametrize(
    ("wrapper", "fits"),
    [
        (lambda engine, new: None, True),
        (lambda *args, **kwargs: None, True),
        (lambda engine, new, at_front: None, False),
        (lambda engine: None, False),
    ],
)
def test_a_plugins_wrapper_may_name_its_parameters_as_it_likes(wrapper, fits, monkeypatch):
    module = SimpleNamespace(Scheduler=type("Scheduler", (), {"add": wrapper}))
    monkeypatch.setitem(sys.modules, "patched", module)
    assert (as_loaded(Piece.parse("patched", "Scheduler.add(request)")) is None) == fits


def test_every_name_that_is_imported_from_vllm_is_in_the_contract():
    listed = {f"{piece.module}.{piece.name.partition('.')[0]}" for piece in ALL_PIECES}
    listed |= {piece.module for piece in ALL_PIECES}
    imported = {
        f"{node.module}.{alias.name}"
        for tree in SOURCES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "vllm"
        for alias in node.names
    }
    # The host platform patches these only where they are there.
    assert imported - listed == {
        "vllm.distributed.kv_transfer.kv_checksum.checksum",
        "vllm.third_party.flash_linear_attention.ops.chunk_delta_h",
    }


def test_every_method_that_the_probe_hooks_is_in_the_contract():
    listed = {piece.name.rpartition(".")[2] for piece in ALL_PIECES if piece.parameters is not None}
    hooked = {
        node.args[1].value
        for tree in SOURCES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("guard.wrap", "hook")
        if isinstance(node.args[1], ast.Constant)
    }
    assert len(hooked) > 15 and hooked <= listed


def test_every_fault_of_the_tables_has_its_needs_listed():
    of_tables = {name for name, fault in FAULTS.items() if fault.command == "scan-tables"}
    assert of_tables <= FEATURES.keys()
