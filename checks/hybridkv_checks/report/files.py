"""Writes a report for scripts, for CI servers and for people."""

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


def remove_report(folder: Path, keep: Path | None = None) -> None:
    """Call before a run, so that one which dies cannot leave an earlier pass standing.

    Raises `UsageError` if `keep`, the report given to `--against`, is the one in `folder`.
    """
    if keep is not None and os.path.realpath(keep) == os.path.realpath(folder / "report.json"):
        raise UsageError(
            f"This run would replace {keep}, and a second try would take its new errors as known.",
            "Give --against a copy of it, or choose another --out.",
        )
    for name in (*reversed(_WRITERS), _SHARE_FILE):
        try:
            (folder / name).unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(
                f"Cannot remove the earlier {folder / name}: {error.strerror}.",
                "Choose another --out.",
            ) from None
