"""The releases of vLLM that hybridkv supports, and the one reading of a version's text."""

import importlib.metadata
import re
from typing import NamedTuple

from hybridkv.errors import HybridKVError


class Release(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


SUPPORTED = (Release(0, 35), Release(0, 36))
OLDEST, NEWEST = SUPPORTED[0], SUPPORTED[-1]
SUPPORTED_TEXT = " and ".join([", ".join(map(str, SUPPORTED[:-1])), str(NEWEST)])
INSTALL_HINT = f"Run `pip install 'vllm=={NEWEST}.*'`, best in an environment of its own."

_NUMBERS = re.compile(r"v?(\d{1,9})\.(\d{1,9})([^+]*)")


def installed_vllm() -> str:
    try:
        return importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        raise HybridKVError("vLLM is not installed.", "Run `pip install vllm`.") from None


def release_of(version: str | None) -> Release | None:
    """The release that `version` is a build of. None where the number does not tell the code.

    A development build is numbered after the last tag, however far main has moved since, and a
    build from a clone without tags calls itself 0.1.dev1.
    """
    numbers = _NUMBERS.match(version or "")
    if numbers is None or "dev" in numbers[3]:
        return None
    return Release(int(numbers[1]), int(numbers[2]))


def resembled_releases(version: str | None) -> list[Release]:
    """The supported releases whose bugs `version` may have.

    A development build lies between the release that it is numbered after and the next. Any other
    version that is not supported is taken for the newest.
    """
    numbers = _NUMBERS.match(version or "")
    base = numbers and Release(int(numbers[1]), int(numbers[2]))
    if base not in SUPPORTED:
        return [NEWEST]
    first = SUPPORTED.index(base)
    return list(SUPPORTED[first : first + (1 if is_tested(version) else 2)])


def is_tested(version: str | None) -> bool:
    return release_of(version) in SUPPORTED


def is_too_old(version: str | None) -> bool:
    release = release_of(version)
    return release is not None and release < OLDEST


def refuse_if_too_old(version: str | None, where: str = "The installed vLLM") -> None:
    """Releases before the oldest have another `KVCacheConfig`, on which all of hybridkv stands."""
    if is_too_old(version):
        raise HybridKVError(
            f"{where} is {version}, which is too old: hybridkv works with vLLM {SUPPORTED_TEXT}.",
            INSTALL_HINT,
        )
