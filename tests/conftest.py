import os

# Before Keras is imported. GPUs otherwise multiply float32 at a lower precision.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The models are tiny, so XLA spends longer optimizing them than they take to run.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# The tests run side by side, and small tensors gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras
import numpy as np
import pytest

from keras_reg.backend import on_gpu


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the long tests")
    parser.addoption("--gpu", action="store_true", help="fail unless the backend uses a GPU")


def pytest_configure(config):
    if config.getoption("--gpu") and not on_gpu():
        raise pytest.UsageError(f"--gpu was given, but {keras.backend.backend()} finds no GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")


@pytest.fixture(autouse=True)
def _fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
    keras.config.set_image_data_format("channels_last")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def photos():
    """Two 45×60 crops from each of the photographs that scikit-learn bundles."""
    from sklearn.datasets import load_sample_images

    small = [image[::5, ::5] for image in load_sample_images().images]
    return np.stack(
        [image[y : y + 45, x : x + 60] for image in small for y, x in ((0, 0), (35, 50))]
    )
