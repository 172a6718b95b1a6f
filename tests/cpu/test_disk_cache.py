import os
import shutil
import subprocess
import sys
from pathlib import Path

import nybble

# Prints how many routines were compiled, and a result.
PROGRAM = """
import torch
from nybble import backends
from nybble.backends.cpu import compiler

compiled, optimized = [], compiler.optimized
compiler.optimized = lambda *args: compiled.append(args) or optimized(*args)
print(backends.resolve("cpu").route(torch.tensor([[0.0, 1.0]]), 2).weights[0, 0].item(), len(compiled))
"""


def test_code_is_compiled_again_only_when_it_is_damaged_or_stale(tmp_path):
    package = shutil.copytree(Path(nybble.__file__).parent, tmp_path / "nybble")

    def run(cache="cache"):
        environment = os.environ | {"PYTHONPATH": str(tmp_path), "NYBBLE_CACHE": str(tmp_path / cache)}
        result, compiled = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment).split()
        return round(float(result), 3), int(compiled)

    assert run() == (0.731, 2)
    assert run() == (0.731, 0)

    damaged = next((tmp_path / "cache").glob("cpu/*/*"))
    damaged.write_bytes(damaged.read_bytes()[:-100])
    assert run() == (0.731, 1)

    helper = package / "backends/cpu/maths.py"  # not the kernel's own file
    helper.write_text(helper.read_text().replace("inside = clamp(x, ", "inside = clamp(2 * x, "))
    assert run() == (0.881, 2)
    assert run(cache="nybble/errors.py/unwritable") == (0.881, 2)
