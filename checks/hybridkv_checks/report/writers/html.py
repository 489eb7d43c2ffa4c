"""Writes report.html, which is one file with no script and nothing to fetch."""

import json
from collections.abc import Callable
from functools import cache
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup

from hybridkv_checks.report.evidence import RequestRow
from hybridkv_checks.report.records import Report
from hybridkv_checks.report.writers import heat_map, page_shapes, score_plot, text
from hybridkv_checks.wording import counted, listed, spanned

_MOST_REQUESTS = 60


def html(report: Report) -> str:
    return _templates().get_template("report.html").render(report=report)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("hybridkv_checks.report.writers"),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )

    def figure(name: str, **values: Any) -> Markup:
        # A report from a file may hold anything, and a figure must not cost the verdict.
        try:
            return Markup(templates.get_template(f"{name}.html").render(**values))
        except (
            ArithmeticError,
            LookupError,
            TypeError,
            ValueError,
            jinja2.UndefinedError,
        ) as error:
            notice = Markup('<p class="undrawn">This figure could not be drawn: {}</p>')
            return notice.format(text.visible(repr(error)))

    helpers: list[Callable[..., Any]] = [figure, counted, listed, spanned, _facts, _requests]
    templates.globals |= {helper.__name__.lstrip("_"): helper for helper in helpers}
    templates.globals |= {
        "text": text,
        "heat_map": heat_map,
        "page_shapes": page_shapes,
        "score_plot": score_plot,
    }
    templates.filters |= {"number": "{:,}".format, "css": lambda share: f"{share:.3%}"}
    return templates


def _shown(value: Any) -> Any:
    return value if isinstance(value, Markup) else text.visible(str(value))


def _facts(values: dict[str, Any]) -> list[tuple[str, str]]:
    """Returns the values that fit a line. The others are in figures, or only in report.json."""
    facts = []
    for key, value in values.items():
        if type(value) is int:
            shown = f"{value:,}"
        elif isinstance(value, str):
            shown = value
        elif isinstance(value, float):
            shown = f"{value:,.6g}"
        else:
            shown = json.dumps(msgspec.to_builtins(value), ensure_ascii=False)
        if value not in (None, "", [], {}) and (isinstance(value, str) or len(shown) <= 300):
            facts.append((key, shown))
    return facts


def _requests(rows: list[RequestRow]) -> list[RequestRow]:
    """Returns the requests to show, in their order. Those that failed take the room first."""
    chosen = sorted(rows, key=lambda row: not row["finding"])[:_MOST_REQUESTS]
    return sorted(chosen, key=lambda row: row["request"])
