import functools

import pytest

from tests.backends.ascend.modelled import on_model


@pytest.fixture(scope="session")
def ascend():
    """From a chip's name to the backend on that chip's model."""
    return functools.cache(on_model)
