"""Running cases, and their results as a support matrix and as JUnit XML."""

import math
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from moe_backends.portable.backend import FEATURES
from moe_backends.testing.cases import Case, cases_for
from moe_backends.testing.subject import ERRORS, NotApplicableError, Subject


@dataclass(frozen=True)
class Result:
    """The outcome of one case.

    Attributes:
        status: "passed", "failed" or "skipped".
        error: The largest finite relative L2 error of any output or gradient that it compared.
    """

    feature: str
    title: str
    status: str
    reason: str
    seconds: float
    error: float | None = None

    @property
    def name(self) -> str:
        return f"{self.feature}: {self.title}"


def run_case(case: Case, subject: Subject) -> Result:
    start, status, reason = time.perf_counter(), "passed", ""
    errors: list[float] = []
    token = ERRORS.set(errors)
    try:
        case.run(subject)
    except NotApplicableError as error:
        status, reason = "skipped", str(error)
    except AssertionError as error:
        status, reason = "failed", str(error) or traceback.format_exc(-3)
    except Exception:
        status, reason = "failed", traceback.format_exc(-3)
    finally:
        ERRORS.reset(token)
    largest = max(filter(math.isfinite, errors), default=None)
    return Result(case.feature, case.title, status, reason, time.perf_counter() - start, largest)


def conforms(results: Sequence[Result]) -> bool:
    """Return whether no case failed and at least one passed, so that refusing every case does not conform."""
    return {result.status for result in results} - {"skipped"} == {"passed"}


def support(results: Sequence[Result], features: frozenset[str]) -> dict[str, str]:
    """Return a verdict for each feature that experts can have, and for any other feature that was declared."""
    verdicts = {}
    for feature in dict.fromkeys([*(case.feature for case in cases_for(FEATURES)), *sorted(features)]):
        counts = Counter(result.status for result in results if result.feature == feature)
        figures = ", ".join(
            f"{counts[status]} {status}" for status in ("failed", "passed", "skipped") if counts[status]
        )
        verdict = "FAILS" if counts["failed"] else "yes" if counts["passed"] else "not shown"
        verdicts[feature] = f"{verdict} ({figures or 'no case'})" if counts or feature in features else "no"
    return verdicts


def markdown(title: str, verdicts: dict[str, str]) -> str:
    rows = [f"| Feature | {title} |", "|---|---|", *(f"| `{name}` | {verdict} |" for name, verdict in verdicts.items())]
    return "\n".join(rows) + "\n"


def junit(title: str, results: Sequence[Result]) -> bytes:
    counts, suites = Counter(result.status for result in results), ElementTree.Element("testsuites")
    totals = {"tests": len(results), "failures": counts["failed"], "errors": 0, "skipped": counts["skipped"]}
    suite = ElementTree.SubElement(suites, "testsuite", {name: str(n) for name, n in totals.items()}, name=title)
    for result in results:
        element = ElementTree.SubElement(
            suite, "testcase", classname=result.feature, name=result.title, time=f"{result.seconds:.3f}"
        )
        if result.status != "passed":
            text = "".join(c for c in result.reason if c.isprintable() or c == "\n")  # XML allows no control codes
            ElementTree.SubElement(element, "failure" if result.status == "failed" else "skipped", message=text)
    return ElementTree.tostring(suites, "utf-8", xml_declaration=True)


def declared(backends: Mapping[str, frozenset[str]]) -> str:
    """Return a Markdown table of the features that backends declare. Those with the same support share a row."""
    rows = defaultdict(list)
    for feature in dict.fromkeys(case.feature for case in cases_for(frozenset().union(*backends.values()))):
        kind, _, value = feature.rpartition("=")
        rows[kind, *("yes" if feature in {"dense", *known} else "no" for known in backends.values())].append(value)
    lines = [
        f"| {f'`{kind}=` ' * bool(kind)}{', '.join(f'`{value}`' for value in values)} | {' | '.join(verdicts)} |"
        for (kind, *verdicts), values in rows.items()
    ]
    return "\n".join([f"| Features | {' | '.join(backends)} |", "|---" * (len(backends) + 1) + "|", *lines])
