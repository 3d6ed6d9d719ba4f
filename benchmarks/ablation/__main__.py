"""Trains each row of a task and prints the table. Finished runs are kept, and not run again."""

import argparse
import hashlib
import json
import re
import statistics
import sys
from pathlib import Path

import keras

from benchmarks.ablation import rows, runs
from benchmarks.ablation.tasks import TASKS
from keras_reg import files

# Apart from the seeds of the report, so that a lucky run is not chosen and then reported.
_FIRST_CHOOSING_SEED = 100
_COLUMNS = ("error", "noisy error", "ECE", "calibrated ECE", "seconds")


def _figures(args, task, row, name, seed):
    """Those of one run, from its file. `None` if it is missing and is not to be run."""
    recipe = row.recipe and repr(row.recipe)
    run = [args.task, name, recipe, row.other, seed, task.epochs, keras.backend.backend()]
    path = args.results / f"{hashlib.sha256(json.dumps(run).encode()).hexdigest()[:16]}.json"
    if not path.exists():
        if args.show:
            return None
        data = task.data[name](args.data_dir, seed)
        figures = runs.run(row, task, data, seed, args.choose)
        with files.replacing(path) as partial:
            partial.write_text(json.dumps({"run": run, "figures": figures}))
        shown = ", ".join(f"{key} {value:.2f}" for key, value in figures.items())
        print(f"{name}, {row.name}, seed {seed}: {shown}", file=sys.stderr)
    return json.loads(path.read_text())["figures"]


def _cell(column, values):
    mean = f"{statistics.mean(values):.{0 if column == 'seconds' and min(values) > 20 else 2}f}"
    spread = column == "error" and len(values) > 1
    return f"{mean} ± {statistics.stdev(values):.2f}" if spread else mean


def _print(name, results):
    columns = [c for c in _COLUMNS if any(c in found[0] for found in results.values())]
    print(f"\n| {name} | seeds | {' | '.join(columns)} |\n{'|---' * (len(columns) + 2)}|")
    for label, found in results.items():
        cells = (_cell(column, [figures[column] for figures in found]) for column in columns)
        print(f"| {label} | {len(found)} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", default="small-images", choices=TASKS)
    parser.add_argument(
        "--choose", action="store_true", help="compare the candidates for the preset, on validation"
    )
    parser.add_argument("--rows", type=re.compile, default="", help="a pattern for their names")
    parser.add_argument("--seeds", type=int, nargs="+", help="in place of each row's own")
    parser.add_argument("--epochs", type=int, help="in place of the task's")
    parser.add_argument("--show", action="store_true", help="print what is finished; run nothing")
    parser.add_argument("--data-dir", type=Path, help="folder with Fashion-MNIST's idx files")
    parser.add_argument("--results", type=Path, default=Path("build/ablation"), help="a folder")
    args = parser.parse_args()
    if args.choose and args.task not in rows.CANDIDATES:
        parser.error(f"--choose needs one of the tasks {', '.join(rows.CANDIDATES)}")
    if args.epochs is not None and args.epochs < 1:
        parser.error(f"--epochs must be at least 1, not {args.epochs}")
    task = TASKS[args.task]
    task = task._replace(epochs=args.epochs or task.epochs)
    every = (rows.candidates if args.choose else rows.ablation)(args.task)
    chosen = [row for row in every if args.rows.search(row.name)]
    if not chosen:
        parser.error(f"--rows matches none of: {'; '.join(row.name for row in every)}")
    for name in task.data:
        results = {}
        for row in chosen:
            seeds = [s + args.choose * _FIRST_CHOOSING_SEED for s in args.seeds or range(row.seeds)]
            if found := list(filter(None, (_figures(args, task, row, name, s) for s in seeds))):
                results[row.name] = found
        _print(name, results)


main()
