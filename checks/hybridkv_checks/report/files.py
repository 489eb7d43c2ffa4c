"""Writes a report for scripts, for CI servers and for people."""

import itertools
import os
from pathlib import Path

from hybridkv.errors import UsageError
from hybridkv.files import write_together
from hybridkv_checks.report.records import Report
from hybridkv_checks.report.writers.junit import junit
from hybridkv_checks.report.writers.markdown import markdown
from hybridkv_checks.report.writers.share import share


def _html(report: Report) -> str:
    from hybridkv_checks.report.writers.html import html  # Keeps Jinja out of --help.

    return html(report)


# report.json is last, so that it is there only once the others are.
_WRITERS = {
    "report.html": _html,
    "summary.md": markdown,
    "junit.xml": junit,
    "report.json": Report.to_json,
}
_SHARE_FILE = "share.md"


def write_report(report: Report, folder: str | os.PathLike[str]) -> None:
    """Writes report.json, junit.xml, summary.md and report.html: all of them whole, or none.

    An earlier run's share.md goes with its report.
    """
    texts = {name: writer(report) + "\n" for name, writer in _WRITERS.items()}
    write_together(Path(folder), texts, outdated=[_SHARE_FILE])


def write_share(report: Report, folder: str | os.PathLike[str]) -> Path:
    """Writes share.md, a bug report with nothing of users in it. Call it after `write_report`."""
    write_together(Path(folder), {_SHARE_FILE: share(report) + "\n"})
    return Path(folder, _SHARE_FILE)


def set_report_aside(folder: Path) -> Path | None:
    """Renames the report in `folder`, so that nothing takes it for that of the next run.

    Each file gets the ending `.earlier-N`, with a new N. Returns the first file's new path.
    """
    names = [*reversed(_WRITERS), _SHARE_FILE]
    present = [name for name in names if os.path.lexists(folder / name)]
    if not present:
        return None
    endings = (f".earlier-{number}" for number in itertools.count(1))
    ending = next(e for e in endings if not any(os.path.lexists(folder / (n + e)) for n in names))
    for name in present:
        try:
            (folder / name).rename(folder / (name + ending))
        except FileNotFoundError:
            continue  # Another run has just moved it.
        except OSError as error:
            raise UsageError(
                f"Cannot set the earlier {folder / name} aside: {error.strerror}.",
                "Choose another --out.",
            ) from None
    return folder / (present[0] + ending)
