"""JUnit XML: a test case for each scenario."""

from __future__ import annotations

from xml.etree import ElementTree

from exportkit.contract.report import Report
from exportkit.parity.render import rows

_TAGS = {"failed": "failure", "not run": "skipped"}


def junit(report: Report) -> str:
    cases = [(each.name, each.status, each.explanation, each.replay or "") for each in report.scenarios]
    if not report.passed and not report.failures:  # over its KL budget, or nothing was compared
        cases.append(("verdict", "failed", report.verdict, ""))
    statuses = [status for _, status, _, _ in cases]
    counts = {
        "tests": len(cases),
        "failures": statuses.count("failed"),
        "skipped": statuses.count("not run"),
        "errors": 0,
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", {key: str(count) for key, count in counts.items()}, name=rows.plain(report.graph)
    )
    for name, status, message, replay in cases:
        case = ElementTree.SubElement(suite, "testcase", classname="exportkit.parity", name=rows.plain(name))
        if status in _TAGS:
            ElementTree.SubElement(case, _TAGS[status], message=rows.plain(message)).text = rows.plain(replay)
    prompts = [
        ", ".join(map(": ".join, zip(rows.PROMPT_HEADS, line, strict=True))) for line in rows.prompt_rows(report)
    ]
    ElementTree.SubElement(suite, "system-out").text = "\n".join(prompts + rows.remarks(report))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode() + "\n"
