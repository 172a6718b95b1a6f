"""A 16x1024 matrix as ggml's C library quantises and decodes it in each format."""

from pathlib import Path

import numpy as np

GGML = dict(np.load(Path(__file__).parents[1] / "data" / "ggml_blocks.npz"))
