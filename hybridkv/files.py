"""Where files are cached, and writing them whole or not at all."""

import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from hybridkv.errors import HybridKVError


def draft_of(path: Path) -> Path:
    """A hidden name beside `path` that no other writer has."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")


@contextmanager
def replace_when_done(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which takes the name `path` only if the block ends well."""
    draft = draft_of(path)
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            _flush(draft)
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)


def write_together(folder: Path, texts: Mapping[str, str], outdated: Iterable[str] = ()) -> None:
    """Leaves all the new files or none, and never one of them beside an earlier or `outdated` one.

    Only a kill or a power cut can leave some. The last name is the first to go and the last to
    come, so where that file is, all are.
    """
    drafts = {folder / name: draft_of(folder / name) for name in texts}
    leftovers = list(drafts.values())
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        for (path, draft), text in zip(drafts.items(), texts.values(), strict=True):
            with _writing(path):
                draft.write_text(text, encoding="utf-8")
                _flush(draft)
        with _writing(folder):
            leftovers += [*reversed(drafts), *(folder / name for name in outdated)]
            for path in leftovers[len(drafts) :]:
                path.unlink(missing_ok=True)
            for path, draft in drafts.items():
                os.replace(draft, path)
    except BaseException:
        for path in leftovers:
            with suppress(OSError):
                path.unlink()
        raise


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HybridKVError(f"Could not write {path}: {error.strerror or error}.") from error


def _flush(path: Path) -> None:
    """Some file systems report a full disk only at fsync, and a crash could leave an empty file."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def cache_folder() -> Path:
    """Where hybridkv keeps what it can make again."""
    if folder := os.environ.get("HYBRIDKV_CACHE"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "hybridkv"
