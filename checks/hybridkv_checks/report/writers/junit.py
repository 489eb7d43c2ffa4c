"""Writes junit.xml, with a test case for the verdict and one for each check."""

from xml.etree import ElementTree

from hybridkv_checks.report.records import Report
from hybridkv_checks.report.writers import text


def junit(report: Report) -> str:
    toys = " (toy stand-ins)" if report.environment.get("stand_ins") else ""
    suite = ElementTree.Element("testsuite", name=f"hybridkv {report.command}{toys}")
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in report.environment.items():
        if not isinstance(value, dict):
            ElementTree.SubElement(properties, "property", name=name, value=str(value))

    def add_case(name: str, element: str | None, message: str, body: str = "") -> None:
        # Many CI servers show a green case's class and name, and nothing else.
        case = ElementTree.SubElement(suite, "testcase", classname=report.command + toys, name=name)
        if element:
            ElementTree.SubElement(case, element, message=message).text = body
        else:
            ElementTree.SubElement(case, "system-out").text = f"{message}\n\n{body}".rstrip()

    paragraphs = [text.setting(report), text.comparison(report)]
    paragraphs += [f"{text.label(finding)} {finding.text()}" for finding in report.findings]
    paragraphs += [f"{fate} {f.code}: {f.message}" for fate, f in text.gone(report)]
    # Skipped cases are green in CI, so the verdict has a case of its own that can be red.
    add_case(
        "verdict",
        {"pass": None, "fail": "failure", "inconclusive": "error"}[report.verdict],
        " ".join([report.summary, *text.caveats(report)]),
        "\n\n".join(filter(None, paragraphs)),
    )
    for check in report.checks:
        outcome = text.outcome(report, check)
        prefix = "" if outcome == check.status else f"{outcome}: "
        element = {"pass": None, "fail": "failure"}.get(outcome, "skipped")
        add_case(check.name, element, prefix + check.summary.removeprefix(prefix))

    counted = {"failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    for name, path in {"tests": "testcase", **counted}.items():
        suite.set(name, str(len(suite.findall(path))))
    for node in suite.iter():
        node.text = node.text and text.visible(node.text)
        node.attrib = {key: text.visible(value) for key, value in node.attrib.items()}
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}'
