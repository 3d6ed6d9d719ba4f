"""Times keras_reg beside its peers, on the backend and device that Keras is set to."""

import argparse
import fnmatch
import gc
import json
import os
import platform
from pathlib import Path

#: The cases of `--quick`, and the contenders that it leaves out.
QUICK = ["256x32x32x3", "step/64x32x32x3", "scores/crossentropy/256x32000"]
SLOW = ["all cores", "kornia", "in fit", "that fit", "AugMix*stock", "stock recipe"]


def matches(name, patterns):
    return any(fnmatch.fnmatchcase(name, f"*{pattern}*") for pattern in patterns)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", help="parts of the names of cases; * is a wildcard")
    parser.add_argument("--skip", nargs="+", default=[], help="parts of 'case: contender'")
    parser.add_argument("--list", action="store_true", help="print the names of the cases")
    parser.add_argument("--quick", action="store_true", help="fewer cases, peers and rounds")
    parser.add_argument("--gpu", action="store_true", help="fail without a GPU, and add its cases")
    parser.add_argument("--json", type=Path, help="default: build/bench/BACKEND.json")
    args = parser.parse_args()

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peers share the GPU.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # Here, since worker processes import this module, and need none of these.
    import keras

    from benchmarks import depth, images, optimizers, peers, pieces, step, timing
    from benchmarks.backends import BACKEND, GPU

    if args.gpu and not GPU:
        parser.error(f"--gpu was given, but the {BACKEND} backend finds no GPU")
    filters = args.filters or (QUICK if args.quick else [""])
    skipped = args.skip + (SLOW if args.quick else [])
    cases = [
        (name, build, getattr(suite, "PACE", {}))
        for suite in (images, pieces, step, depth, optimizers)
        for name, build in suite.cases()
        if matches(name, filters) and not matches(name, skipped)
    ]
    if not cases:
        parser.error(f"no case matches {filters}; --list prints their names")
    if args.list:
        print(*(name for name, _, _ in cases), sep="\n")
        return

    device = str(keras.ops.zeros(1).device)
    setting = {"keras": keras.version(), "backend": BACKEND, "device": device}
    setting |= {"machine": platform.machine(), "cores": peers.CORES}
    print(*(f"{key}: {value}" for key, value in setting.items()), sep=", ")
    path, results = args.json or Path(f"build/bench/{BACKEND}.json"), {}
    path.parent.mkdir(parents=True, exist_ok=True)
    for name, build, pace in cases:
        contenders = {k: v for k, v in build().items() if not matches(f"{name}: {k}", skipped)}
        pace = {"rounds": 5} | pace | ({"rounds": 3} if args.quick else {})
        results[name] = timing.measure(contenders, **pace)
        timing.show(name, results[name])
        path.write_text(json.dumps({**setting, "cases": results}, indent=1))
        del contenders
        gc.collect()


if __name__ == "__main__":
    main()
