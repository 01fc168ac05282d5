"""These tests need SGLang, which `make test-sglang` installs in an environment of its own."""

import importlib.util

if importlib.util.find_spec("sglang") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    from tests.integrations.sglang import stand_ins  # noqa: F401
