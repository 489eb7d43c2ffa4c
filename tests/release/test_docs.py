"""The manual names only links, flags, files, variables and Python names that exist."""

import ast
import functools
import importlib.util
import re
from pathlib import Path

import pytest
import typer

from hybridkv_cli.main import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
REPORTS = sorted((ROOT / "reports").glob("*.md"))
HOMES = {"hybridkv": ROOT, "hybridkv_checks": ROOT / "checks", "hybridkv_cli": ROOT / "cli"}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]+")
WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")
SOURCE_PATH = re.compile(
    r"(?<![\w/.])(?:benchmarks|tests|examples|hybridkv|checks|cli)/[\w/.-]+(?:\.\w+|/)"
)
# Where the flags of vLLM, of its router and of our own scripts are declared.
DECLARING = {
    "vllm": ("engine/arg_utils.py", "entrypoints/common/cli_args.py", "entrypoints/cli/serve.py"),
    "vllm_router": ("router_args.py",),
}
OF_OTHER_PROGRAMS = {"--no-deps", "--disaggregation-mode", "--privileged", "--target"}
PLACEHOLDERS = {"--x", "--no-x"}


@functools.cache
def flags_by_command():
    commands = typer.main.get_command(app).commands
    return {
        name: {"--help", *(f for p in command.params for f in (*p.opts, *p.secondary_opts))}
        for name, command in commands.items()
    }


@functools.cache
def declared_elsewhere():
    files = [*(ROOT / "benchmarks").glob("*.py")]
    for package, names in DECLARING.items():
        files += [Path(importlib.util.find_spec(package).origin).parent / name for name in names]
    text = "\n".join(file.read_text() for file in files)
    fields = re.findall(r"^    (\w+): ", text, re.MULTILINE)
    return {*FLAG.findall(text), *(f"--{field.replace('_', '-')}" for field in fields)}


@functools.cache
def variables():
    sources = (file for name, home in HOMES.items() for file in (home / name).rglob("*.py"))
    return {name for file in sources for name in re.findall(r"HYBRIDKV_\w+", file.read_text())}


def path_of(page):
    return page.relative_to(ROOT).as_posix()


def spans_of(text):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", FENCE.sub("", text))]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def bad_links(text, page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCE.sub("", text)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            yield link


def bad_commands(text):
    blocks = [body for kind, body in FENCE.findall(text) if kind in ("sh", "console")]
    lines = [*"\n".join(blocks).replace("\\\n", " ").splitlines(), *spans_of(text)]
    for line in lines:
        if match := re.search(r"(?:^|\$ |run |&& |=\S+ )hybridkv ([a-z][a-z-]*)(.*)", line):
            if (known := flags_by_command().get(match[1])) is None:
                yield f"hybridkv {match[1]}"
                continue
            value_follows = False
            for word in WORD.findall(match[2]):
                if word in ("--", "|", "&&", "#"):
                    break
                if FLAG.match(word) and not value_follows and word.partition("=")[0] not in known:
                    yield f"hybridkv {match[1]} {word}"
                value_follows = word.endswith("-args")


def bad_flags(text):
    known = declared_elsewhere().union(
        OF_OTHER_PROGRAMS, PLACEHOLDERS, *flags_by_command().values()
    )
    for span in spans_of(text):
        for flag in FLAG.findall(span) if span.startswith("--") else ():
            if known.isdisjoint({flag, flag.replace("--no-", "--", 1)}):
                yield flag


def is_defined(dotted):
    """By reading, since some of these modules import vLLM."""
    package, *rest = dotted.split(".")
    path = HOMES[package] / package
    while rest and ((path / rest[0]).is_dir() or (path / f"{rest[0]}.py").exists()):
        path /= rest.pop(0)
    source = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return all(re.search(rf"\b{name}\b", source.read_text()) for name in rest)


def bad_names(text):
    names = re.findall(r"(?<![\w/.-])hybridkv(?:_checks|_cli)?(?:\.\w+)+", " ".join(spans_of(text)))
    for kind, body in FENCE.findall(text):
        for node in ast.walk(ast.parse(body)) if kind == "python" else ():
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in HOMES:
                names += [f"{node.module}.{alias.name}" for alias in node.names]
    keys_of_formats = {"hybridkv.capture", "hybridkv.checksum"}
    yield from (name for name in names if name not in keys_of_formats and not is_defined(name))
    for name in re.findall(r"HYBRIDKV_[A-Z_]*[A-Z]\b", text):
        if name not in variables():
            yield name
    for path in SOURCE_PATH.findall(text):
        if not (ROOT / path).exists():
            yield path


def flaws(text, page):
    return [*bad_links(text, page), *bad_commands(text), *bad_flags(text), *bad_names(text)]


@pytest.mark.parametrize("page", PAGES, ids=path_of)
def test_what_a_page_names_exists(page):
    assert flaws(page.read_text(), page) == []


@pytest.mark.parametrize("report", REPORTS, ids=path_of)
def test_a_reports_links_lead_somewhere(report):
    assert list(bad_links(report.read_text(), report)) == []


@pytest.mark.parametrize(
    "text",
    [
        "[a](docs/nowhere.md)",
        "[a](docs/install.md#nowhere)",
        "`hybridkv nothing`",
        "```sh\nhybridkv diff a b \\\n  --dry-run\n```",
        "`--no-such-thing`",
        "`hybridkv.launch.nothing`",
        "```python\nfrom hybridkv_checks import Nothing\n```",
        "`HYBRIDKV_NOTHING`",
        "`python benchmarks/nothing.py`",
        "`hybridkv/connector/nothing/`",
    ],
)
def test_each_kind_of_flaw_is_seen(text):
    assert len(flaws(text, PAGES[0])) == 1


def test_the_readme_links_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if f"({path_of(page)}" not in readme] == []


def test_the_index_of_reports_links_every_report():
    index = ROOT / "reports/README.md"
    text = index.read_text()
    assert [page for page in REPORTS if page != index and f"({page.name})" not in text] == []
