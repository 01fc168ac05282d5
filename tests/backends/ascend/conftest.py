import functools

import pytest

from tests.backends.ascend.modelled import on_model


@pytest.fixture(scope="session")
def ascend():
    """A function from a chip's name to the backend running on the CPU model of that chip."""
    return functools.cache(on_model)
