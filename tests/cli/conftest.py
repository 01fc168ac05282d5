import sys

import pytest
import transformers

from moe_backends_command import main
from tests.cli.models import SIZES, save_model


@pytest.fixture
def command(monkeypatch, capsys):
    def command(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["moe-backends", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        assert exit_info.value.code == status, output
        return output

    monkeypatch.setenv("MOE_BACKEND", "")  # so that what a command sets is undone
    return command


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path, transformers.MixtralConfig(**SIZES))
