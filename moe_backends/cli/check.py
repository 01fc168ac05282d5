"""`check`: runs the conformance kit on one backend."""

import dataclasses
import shlex
from collections.abc import Sequence

from moe_backends.base.storage import output_file, write_atomically
from moe_backends.cli.check_report import ReportFile
from moe_backends.cli.output import complain, note, print_json, print_table, progress_bar
from moe_backends.testing import report
from moe_backends.testing.cases import Case, cases_for, matching
from moe_backends.testing.subject import Subject


@dataclasses.dataclass(frozen=True)
class Request:
    patterns: Sequence[str] = ()
    junit: str | None = None
    matrix: str | None = None
    report: str | None = None


def run(subject: Subject, request: Request, as_json: bool) -> bool:
    """Run the cases and write the reports. Return whether the backend passed them."""
    paths = request.junit, request.matrix, request.report
    junit, matrix, report_path = (output_file(path) if path else None for path in paths)
    capabilities, title = subject.backend.probe(subject.device), f"{subject.backend.name} on {subject.device}"
    cases = _selected(cases_for(capabilities.features), request.patterns, title)
    results: list[report.Result] = []
    file = ReportFile(report_path, subject, request.patterns) if report_path else None
    with progress_bar(f"Checking {title} with {len(cases)} case{'s' * (len(cases) != 1)}") as advance:
        for case in cases:
            if file:
                file.write(results, running=case.name)
            results.append(report.run_case(case, subject))
            advance(len(results), len(cases))
    verdicts, passed = report.support(results, capabilities.features), report.conforms(results)
    if request.patterns:
        verdicts = {case.feature: verdicts[case.feature] for case in cases}
    if junit:
        write_atomically(junit, report.junit(title, results))
    if matrix:
        write_atomically(matrix, report.markdown(title, verdicts).encode())
    if as_json:
        about = {"backend": subject.backend.name, "device": str(subject.device), "summary": capabilities.summary}
        print_json(about | {"passed": passed, "support": verdicts, "cases": list(map(dataclasses.asdict, results))})
    else:
        print_table(f"{title}: {capabilities.summary}", ["feature", "supported"], list(verdicts.items()))
    failures = [result for result in results if result.status == "failed"]
    for result in failures:
        complain("error", f"{result.name}: {result.reason}")
        note(f"to run it alone: {_command_for(subject, result.name)}")
    if subject.device.type == "cpu" and subject.backend.device_type is None:
        note(f"only {title} was checked; for an accelerator's own backend, pass --backend")
    if not passed and not failures:
        skipped = f"it skipped them all, the first because: {results[0].reason}" if results else ""
        complain("error", f"{title} ran no case: {skipped or 'it declares no dtype or no activation'}")
    if file:
        file.finish(cases, results)
    return passed


def _selected(cases: list[Case], patterns: Sequence[str], title: str) -> list[Case]:
    names = set()
    for pattern in patterns:
        if not (found := matching(cases, pattern)):
            example = '-k "dense: output" or -k "w4a16*gradients"'
            raise ValueError(f'no case of {title} matches {pattern!r}; a name is "FEATURE: TITLE", as in {example}')
        names |= {case.name for case in found}
    return [case for case in cases if case.name in names] if patterns else cases


def _command_for(subject: Subject, name: str) -> str:
    options = "--backend", subject.backend.name, "--device", str(subject.device), "-k", name
    return shlex.join(["moe-backends", "check", *options])
