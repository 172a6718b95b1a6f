import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

KERNELS = """
    _expand _matvec _normalize _matmul _route _schedule _combine rotations prepare _attend _convolve _recur _gate
    _solve _scan _hadamard _find_peaks _narrow _collect _cut _weigh _pick _best_candidate _round_to_codes _unpack
"""
# Each target takes a minute or more, so the two that most resemble others wait to be asked for.
TARGETS = ["sm_89", "sm_90", "sm_120", "gfx942"] + ["sm_80", "gfx1100"] * ("NYBBLE_ALL_TARGETS" in os.environ)


@pytest.mark.parametrize("target", TARGETS)
def test_kernels_compile_within_the_targets_shared_memory(target):
    result = subprocess.run(
        [sys.executable, "-m", "tests.gpu.compile_cover", target],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert set(result.stdout.split()) == set(KERNELS.split())
