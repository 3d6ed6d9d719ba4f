"""Code that stands in for the download of Fashion-MNIST, to run ahead of the quickstart."""

RANDOM_DATA = """
import keras, numpy as np
def load_data(rng=np.random.default_rng(0)):
    return [(rng.integers(0, 256, (n, 28, 28), "uint8"), np.arange(n) % 10) for n in (4032, 32)]
keras.datasets.fashion_mnist.load_data = load_data
"""
