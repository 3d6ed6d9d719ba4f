"""DataParallel on JAX, MirroredStrategy on TensorFlow, and two processes on PyTorch."""

import math
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
from helpers import BACKEND, ROOT


@pytest.mark.skipif(
    BACKEND == "torch" and keras.version().startswith("3.15"), reason="its `fit` has no DDP"
)
def test_replicas_draw_differently_and_agree_on_all_else(tmp_path):
    ranks, env = range(2 if BACKEND == "torch" else 1), {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, ROOT / "tests/replicated.py", tmp_path]
    processes = [
        subprocess.Popen([*command, str(rank)], env={**env, "KERAS_BACKEND": BACKEND})
        for rank in ranks
    ]
    try:
        assert not any(process.wait(600) for process in processes)
    finally:
        for process in processes:
            process.kill()
    results = [np.load(tmp_path / f"{rank}.npz") for rank in ranks]
    draws, kernels = (np.concatenate([r[name] for r in results]) for name in ("draws", "kernels"))
    for first, second in zip(*draws, strict=True):
        assert not np.allclose(first, second)
    np.testing.assert_array_equal(*kernels)
    assert 0.2 < (kernels == 0).mean() < 1
    assert all(r["epochs"].tolist() == [5, 2] for r in results)
    files = sorted(path.name for path in tmp_path.glob("best*"))
    assert files == ["best0.initial.weights.h5", "best0.weights.h5"]
    if BACKEND == "jax":
        # The gradient of the head, and nothing else as large as an image.
        shapes = [shape.split(",") for shape in results[0]["moved"] if shape]
        assert [sorted(s) for s in shapes if math.prod(map(int, s)) >= 100] == [["3", "300"]]
