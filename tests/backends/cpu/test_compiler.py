"""Finding a compiler, choosing an instruction set, and what happens without either."""

import functools
import json
import multiprocessing
import shutil

import pytest
import torch

import moe_backends as mb
from moe_backends.cli import doctor
from moe_backends.runtime import discovery
from moe_backends_cpu import compiler, instruction_sets, library
from moe_backends_cpu.instruction_sets import INSTRUCTION_SETS, PLAIN, VARIABLE
from tests.backends.cpu.builds import system_compiler
from tests.support.cases import Target

CONFIG = mb.MoEConfig(16, 8, 4, 2, dtype=torch.float32)


@pytest.fixture
def _forgetting(monkeypatch):
    monkeypatch.setattr(library, "_first_library", functools.cache(library._first_library.__wrapped__))
    discovery._warn_once.cache_clear()


@pytest.mark.usefixtures("_forgetting")
@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"CC": "", "PATH": ""}, "there is no C compiler.*install"),
        ({"CC": "no-such-cc -m64"}, "CC names the C compiler 'no-such-cc', which does not exist"),
        ({"CC": "cc -nostdinc", VARIABLE: "plain"}, r"cc cannot compile its kernels \(.*error.*\.h"),
        ({VARIABLE: "avx1024"}, "MOE_BACKENDS_CPU_ISA is 'avx1024', but this processor runs only these: .*plain"),
    ],
)
def test_without_kernels_a_layer_is_portable_and_warns_once(monkeypatch, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.warns(RuntimeWarning, match=f"using backend portable on cpu, not cpu: {cause}") as caught:
        layers = [Target(None, torch.device("cpu")).check(CONFIG, 3)[0] for _ in range(2)]
    assert [layer.backend.name for layer in layers] == ["portable"] * 2
    assert len(caught) == 1
    with pytest.raises(mb.BackendError, match=cause):
        mb.MoELayer(CONFIG, "cpu", "cpu")


@pytest.mark.usefixtures("_forgetting")
def test_doctor_says_what_to_install(monkeypatch, capsys):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    assert doctor.report(as_json=True)
    found = json.loads(capsys.readouterr().out)["devices"][-1]
    assert found["chosen"] == "portable"
    assert any("no C compiler" in each["reason"] and "install" in each["reason"] for each in found["verdicts"])


@pytest.mark.usefixtures("_forgetting")
def test_an_instruction_set_that_the_compiler_lacks_is_passed_over(monkeypatch):
    unknown = PLAIN.extended("unknown", (), ("-mno-such-instructions",))
    monkeypatch.setattr(library, "candidates", lambda: [unknown, PLAIN])
    assert library.best_library().description.startswith("plain kernels")


@pytest.mark.parametrize(
    ("capabilities", "is_amx_permitted", "want"),
    [
        (INSTRUCTION_SETS["amx"].capabilities, True, "amx"),
        (INSTRUCTION_SETS["amx"].capabilities, False, "avx512-bf16"),
        ((*INSTRUCTION_SETS["avx2"].capabilities, "avx512_f"), False, "avx2"),
        (("neon",), False, "neon"),
    ],
)
def test_the_best_instruction_set_is_chosen(monkeypatch, capabilities, is_amx_permitted, want):
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(capabilities, True))
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: is_amx_permitted)
    assert instruction_sets.candidates()[0].name == want


def test_the_cache_key_covers_the_compiler_the_options_and_the_headers(monkeypatch, tmp_path):
    found = system_compiler()
    keys = [found.key(PLAIN), found.key(INSTRUCTION_SETS["avx2"]), compiler.Compiler(found.command, "0").key(PLAIN)]
    monkeypatch.setattr(compiler, "SOURCE", shutil.copytree(compiler.SOURCE, tmp_path / "source"))
    assert found.key(PLAIN) == keys[0]
    (compiler.SOURCE / "simd.h").write_text("")
    assert len({*keys, found.key(PLAIN)}) == 4


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_processes_may_compile_at_the_same_time(monkeypatch, tmp_path):
    monkeypatch.setenv("MOE_BACKENDS_CACHE", str(tmp_path))
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=library.load_library, args=(system_compiler(), PLAIN)) for _ in range(3)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 3
    assert len(list((tmp_path / "kernels").iterdir())) == 1
