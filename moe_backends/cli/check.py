"""`check`: runs the conformance kit on one backend."""

import dataclasses

from moe_backends.base.storage import output_file, write_atomically
from moe_backends.cli.output import complain, note, print_json, print_table, progress
from moe_backends.testing import report
from moe_backends.testing.cases import cases_for
from moe_backends.testing.subject import Subject


def run(subject: Subject, junit_path: str | None, matrix_path: str | None, as_json: bool) -> bool:
    """Run every case and write the reports. Return whether the backend conforms."""
    junit, matrix = (output_file(path) if path else None for path in (junit_path, matrix_path))
    capabilities, title = subject.backend.probe(subject.device), f"{subject.backend.name} on {subject.device}"
    cases = cases_for(capabilities.features)
    with progress(f"Checking {title} with {len(cases)} cases"):
        results = [report.run_case(case, subject) for case in cases]
    verdicts, passed = report.support(results, capabilities.features), report.conforms(results)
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
        complain("error", f"{result.feature}: {result.title}: {result.reason}")
    if subject.device.type == "cpu" and subject.backend.device_type is None:
        note(f"only {title} was checked; for an accelerator's own backend, pass --backend")
    if not passed and not failures:
        complain("error", f"{title} ran no case: it refused them all, or declares no dtype or no activation")
    return passed
