import doctest
import importlib.util
import json
import re
import runpy
import subprocess
import sys

import keras
import numpy as np
import pytest
from helpers import BACKEND, ROOT, assert_close, run_python, slow_except_on
from offline import RANDOM_DATA

import keras_reg as kr

BACKENDS = ["tensorflow", "jax", "torch"]
HIDE = """
import sys
from importlib.machinery import PathFinder
class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, *args):
        return None if name in {names} else super().find_spec(name, *args)
sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
"""
TRAIN = """
import keras, numpy as np, keras_reg as kr
x = np.random.default_rng(0).integers(0, 256, (16, 6, 6, 3), dtype="uint8")
y = np.arange(16) % 3
"""
BUILD = """
model = keras.Sequential([
    keras.Input((6, 6, 3)),
    keras.layers.Rescaling(1 / 255),
    kr.layers.StochasticBlock(keras.layers.Dense(3), 0.5),
    keras.layers.Flatten(),
    keras.layers.Dense(3),
])
model = kr.regularize(model, augment=kr.layers.RandAugment(num_ops=1), mix=kr.layers.MixUpCutMix())
loss = kr.losses.SmoothedCrossentropy(from_logits=True)
model.compile(kr.optimizers.AdamW(), loss, metrics=["acc"])
model.train_on_batch(x, y)
"""


def test_a_file_saved_with_one_backend_alone_trains_on_in_another(tmp_path):
    """Over the three test runs, each backend saves once and loads once."""
    other = BACKENDS[BACKENDS.index(BACKEND) - 1]
    if not importlib.util.find_spec(other):
        pytest.skip(f"{other} is not installed")
    path = tmp_path / "model.keras"
    hide = HIDE.format(names=set(BACKENDS) - {other})
    finish = f"model.save({str(path)!r})\n"
    finish += "print([model.evaluate(x, y, verbose=0)[0], float(model.train_on_batch(x, y)[0])])"
    expected = json.loads(run_python(hide + TRAIN + BUILD + finish, other))
    x = np.random.default_rng(0).integers(0, 256, (16, 6, 6, 3), dtype="uint8")
    y, model = np.arange(16) % 3, keras.saving.load_model(path)
    assert model.optimizer.iterations.numpy() == 1
    actual = [model.evaluate(x, y, verbose=0)[0], model.train_on_batch(x, y)[0]]
    assert_close(np.array(actual), expected, 1e-3)


def test_only_public_keras_is_used_and_one_package_names_a_backend():
    for path in (ROOT / "keras_reg").rglob("*.py"):
        source = path.read_text()
        assert "keras.src" not in source, path
        assert path.parent.name == "backend" or not re.search(
            r"(?m)^ *(import|from) (jax|torch|tensorflow)", source
        )


@pytest.mark.parametrize(
    "module",
    [kr.constraints, kr.recipes.recipe, kr.losses, kr.maths.depth, kr.metrics, kr.regularizers],
)
def test_docstring_examples_run(module):
    result = doctest.testmod(module)
    assert result.attempted and not result.failed


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{p.name}" for p in sorted(ROOT.glob("docs/*.md")))]
)
def test_examples_in_the_docs_run(page, rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layers = keras.layers
    scope = {
        "keras": keras,
        "kr": kr,
        "images": rng.integers(0, 256, (20, 8, 8, 3), dtype="uint8"),
        "labels": rng.integers(0, 10, 20),
        "model": keras.Sequential([keras.Input((8, 8, 3)), layers.Flatten(), layers.Dense(10)]),
    }
    text = (ROOT / page).read_text()
    monkeypatch.setattr(keras.datasets.fashion_mnist, "load_data", None)
    exec(RANDOM_DATA, {})
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code.replace("epochs=100", "epochs=2").replace("trials=20", "trials=1"), scope)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert ((ROOT / page).parent / link).exists()


def test_the_ablation_keeps_its_runs_and_chooses_without_the_test_set(
    tmp_path, monkeypatch, capsys
):
    from benchmarks.ablation import runs, tasks

    data = tasks.TASKS["tabular"].data["breast_cancer"](None, 0)
    rows = [{row.tobytes() for row in part[0]} for part in (data.train, data.choice, data.test)]
    assert sum(map(len, rows)) == len(set.union(*rows)) == 569

    def table(data, *arguments):
        task = tasks.TASKS["tabular"]._replace(data={"cancer": lambda *_: data}, epochs=2)
        monkeypatch.setitem(tasks.TASKS, "tabular", task)
        common = ["", "tabular", "--seeds", "0", "--results", str(tmp_path)]
        monkeypatch.setattr(sys, "argv", [*common, *arguments])
        runpy.run_module("benchmarks.ablation", run_name="__main__")
        return capsys.readouterr().out

    assert "| none | 1 |" in table(data._replace(test=None), "--choose", "--rows", "none")
    first = table(data, "--rows", "^recipe")
    assert float(re.search(r"\| recipe \| 1 \| ([\d.]+)", first)[1]) < 15  # A constant errs on 37%.
    monkeypatch.setattr(runs, "run", None)
    assert table(data, "--rows", "^recipe") == first


@slow_except_on("jax")
def test_the_quickstart_reports_both_models_and_draws_the_curves(tmp_path, monkeypatch):
    pytest.importorskip("mlxtend")
    monkeypatch.delenv("XLA_FLAGS")  # This model is large enough to be worth optimizing.
    command = [sys.executable, "examples/quickstart.py", "--epochs", "1", "--output", tmp_path]
    out = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert re.search(r"\nplain( +[\d.]+%){3} +\d+ s\nrecipe( +[\d.]+%){3} +\d+ s\n", out)
    assert "RandAugment" in (tmp_path / "recipe.html").read_text("utf-8")
    assert (tmp_path / "learning_curves.png").read_bytes().startswith(b"\x89PNG")


@slow_except_on("jax")
def test_the_lasso_example_follows_scikit_learn(tmp_path, monkeypatch, capsys):
    picture = tmp_path / "path.png"
    monkeypatch.setattr(sys, "argv", ["", "--points", "2", "--output", str(picture)])
    runpy.run_path(str(ROOT / "examples/lasso_path.py"), run_name="__main__")
    gap = re.search(r"Largest gap to scikit-learn: (.*)", capsys.readouterr().out)[1]
    assert float(gap) < 1e-3
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("time_series", marks=[] if BACKEND == "jax" else pytest.mark.slow),
        pytest.param("transformer", marks=pytest.mark.slow),
    ],
)
def test_an_example_compares_both_models(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--epochs", "1"])
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    found = re.findall(r"(\w+): held-out loss [\d.]+, error", capsys.readouterr().out)
    assert found == ["plain", "regularized"]
