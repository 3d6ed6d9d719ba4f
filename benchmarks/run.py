"""Times keras_reg beside its peers, on the backend and device that Keras is set to.

KERAS_BACKEND=jax python -m benchmarks.run [policies] [step] [pieces] [optimizers] [depth]
"""

import argparse

import keras

from benchmarks import depth, optimizers, pieces, policies, step

SUITES = {
    "policies": policies.main,
    "step": step.main,
    "pieces": pieces.main,
    "optimizers": optimizers.main,
    "depth": depth.main,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    names = parser.parse_args().suites or list(SUITES)
    if unknown := set(names) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
    device = keras.ops.zeros(1).device
    print(f"Keras {keras.version()} on {keras.backend.backend()}, {device}")
    for name in names:
        SUITES[name]()


if __name__ == "__main__":
    main()
