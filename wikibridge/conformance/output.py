"""A report for people, and for CI systems."""

from collections import Counter
from collections.abc import Iterator
from xml.etree import ElementTree

from wikibridge.conformance.checks import MUST, SHOULD
from wikibridge.conformance.findings import Report, Result
from wikibridge.text import counted, printable


def verdict(result: Result) -> str:
    if result.status == "failed":
        return "FAIL" if result.level == MUST else "warn"
    return "ok" if result.status == "passed" else "skip"


def summary(report: Report) -> str:
    counts = Counter(map(verdict, report.checks))
    return (
        f"{printable(report.manager)} {'conforms' if report.conforms else 'does not conform'}: "
        f"{counts['ok']} passed, {counted(counts['FAIL'], 'failure')} of a {MUST}, "
        f"{counted(counts['warn'], 'departure')} from a {SHOULD}, {counts['skip']} skipped"
    )


def text_lines(report: Report) -> Iterator[str]:
    """A line for each check, and then the failures in full, the likeliest cause first."""
    width = max(len(result.name) for result in report.checks)
    for result in report.checks:
        # After a grave failure, most checks have the same reason; it would bury the cause.
        if report.conforms or result.status != "skipped":
            text = result.reason or result.rule
            yield f"{verdict(result):4}  {result.level:6}  {result.name:{width}}  {text}"
    for level in (MUST, SHOULD):
        for result in sorted(report.checks, key=lambda one: one.name != report.first_failure):
            if result.status == "failed" and result.level == level:
                yield ""
                yield f"{verdict(result)} {result.name} ({level}; {result.source}): {result.rule}"
                yield from (f"  {line}" for line in _details(result))
    yield ""
    yield summary(report)


def _details(result: Result) -> Iterator[str]:
    for example in result.examples:
        yield example.message
        yield from (f"  after     {step}" for step in example.sequence)
        if example.sent:
            yield f"  sent      {example.sent}"
        if example.received:
            yield f"  received  {example.received}"
    if more := result.breaches - len(result.examples):
        yield f"and {more} more"


def junit(report: Report) -> bytes:
    """Only a failed MUST is a failure. A failed SHOULD passes, with its details as output."""
    counts = Counter(map(verdict, report.checks))
    totals = {
        "tests": str(len(report.checks)),
        "failures": str(counts["FAIL"]),
        "errors": "0",
        "skipped": str(counts["skip"]),
    }
    root = ElementTree.Element("testsuites", totals)
    name = f"wikibridge conform {printable(report.manager)}"
    suite = ElementTree.SubElement(root, "testsuite", totals, name=name)
    for result in report.checks:
        case = ElementTree.SubElement(suite, "testcase", classname=result.level, name=result.name)
        details = "\n".join([f"{result.level} ({result.source}): {result.rule}", *_details(result)])
        if result.status == "skipped":
            ElementTree.SubElement(case, "skipped", message=result.reason)
        elif verdict(result) == "FAIL":
            message = result.examples[0].message
            ElementTree.SubElement(case, "failure", message=message, type=MUST).text = details
        elif result.status == "failed":
            ElementTree.SubElement(case, "system-out").text = details
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"
