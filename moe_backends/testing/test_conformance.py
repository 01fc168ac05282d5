"""The conformance kit as pytest tests. It runs on the backend in `MOE_BACKEND`, or else on the default one."""

import pytest

from moe_backends.testing.cases import Case, cases_for
from moe_backends.testing.subject import NotApplicableError, Subject

SUBJECT = Subject.find()
CASES = cases_for(SUBJECT.features)


def test_it_declares_and_accepts_a_plain_layer() -> None:
    plain = [case for case in CASES if case.name == "dense: output"]
    assert plain, f"backend {SUBJECT.backend.name} declares no dtype or no activation"
    plain[0].run(SUBJECT)


@pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])
def test_it_conforms(case: Case) -> None:
    try:
        case.run(SUBJECT)
    except NotApplicableError as error:
        pytest.skip(str(error))
