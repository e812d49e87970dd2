import json
import os
import subprocess
import sys

import pytest

from halfproof.engine.build import KERNELS, _built_library

CHECK = """
import json, torch, halfproof as hp
from halfproof.hardware.machine import describe_machine
from halfproof.record.document import new_document
from halfproof.report.render import terminal
model = torch.nn.GRU(4, 4, batch_first=True)
case = hp.Case("gru", model, [(torch.randn(2, 3, 4), None)], hp.Outputs())
row = hp.check_accuracy(case, "fp32", backend="onednn")
print(json.dumps([row.to_dict(), terminal(new_document(describe_machine(), [row], complete=True))]))
"""


def start(**environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen([sys.executable, "-c", CHECK], env=environment, stdout=subprocess.PIPE)


def finish(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return json.loads(output)


def test_two_processes_that_start_together_build_once(tmp_path):
    compiler = tmp_path / "counting-compiler"
    compiler.write_text(f'#!/bin/sh\necho run >> "{tmp_path}/runs"\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    processes = [start(CXX=compiler, HALFPROOF_CACHE=tmp_path / "a cache") for _ in range(2)]
    for row, _ in map(finish, processes):
        assert (row["verdict"], row["fallbacks"]) == ("pass", [])
    assert (tmp_path / "runs").read_text() == "run\n"


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_working_compiler_stock_runs_and_the_row_and_header_say_so(tmp_path, compiler):
    row, report = finish(start(CXX=compiler, HALFPROOF_CACHE=tmp_path))
    assert row["verdict"] == "pass"
    (fallback,) = row["fallbacks"]
    assert fallback.startswith("stock GRU runs: the kernels could not be built")
    assert compiler in fallback
    assert fallback in report.split("\n\n")[0]


@pytest.mark.parametrize("damaged", [b"", b"a lib", b"a librarx", b"a library\0"])
def test_a_damaged_library_is_built_again_and_an_intact_one_is_not(tmp_path, monkeypatch, damaged):
    compiler = tmp_path / "compiler"
    compiler.write_text(
        f'#!/bin/sh\necho run >> "{tmp_path}/runs"\nfor last; do :; done\n'
        'printf "a library" > "$last"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("HALFPROOF_CACHE", str(tmp_path / "a [cache]"))
    _built_library(KERNELS).write_bytes(damaged)
    assert [_built_library(KERNELS).read_bytes() for _ in range(2)] == [b"a library"] * 2
    assert (tmp_path / "runs").read_text() == "run\n" * 2
