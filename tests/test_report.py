from html.parser import HTMLParser

import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, classifier, linear
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.metrics import calinski_harabasz_score
from test_calibration import outside, sample

import keras_reg as kr
from keras_reg.diagnostics import inventory, verdicts
from keras_reg.diagnostics.measures import Errors, Measures

D, L, layers = kr.diagnostics, kr.layers, keras.layers
HOSTILE = '<script>alert("$x_{$")'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def axes():
    return Figure().subplots()


@pytest.mark.parametrize(
    ("verdict", "count", "strength", "advice"),
    [
        ("overfitting", 40, 0, "Add weight decay"),
        ("underfitting", 1200, 0.15, "Weaken or remove what is in force: penalty"),
    ],
)
def test_the_verdict_on_real_runs(verdict, count, strength, advice, tmp_path, capsys):
    x, y = load_digits(return_X_y=True)
    train, validation = (x[:count] / 16, y[:count]), (x[1200:] / 16, y[1200:])
    hidden = layers.Dense(
        64, "relu", kernel_regularizer=kr.regularizers.L1(strength) if strength else None
    )
    model = keras.Sequential([keras.Input((64,)), hidden, layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    history = model.fit(*train, 600, 30, verbose=0)
    found = D.report(model, history, train, validation, path=tmp_path / "report.html")
    assert found.verdict == verdict and any(advice in line for line in found.advice)
    assert capsys.readouterr().out == f"{found}\n"
    for error, (x, y) in ((found.train_error, train), (found.validation_error, validation)):
        assert_close(error, np.mean(model.predict(x, verbose=0).argmax(1) != y))


@pytest.mark.parametrize(
    ("train", "validation", "count", "rise", "verdict"),
    [
        (0.0, 0.135, 1000, 0, "overfitting"),
        (0.0, 0.05, 20, 0, "balanced"),  # One error in 20 shows nothing.
        (0.002, 0.015, 10_000, 0, "balanced"),
        (0.06, 0.10, 10_000, 0, "balanced"),
        (0.06, 0.10, 10_000, 0.3, "overfitting"),
        (0.2, 0.4, 1000, 0, "overfitting"),
        (0.06, 0.068, 1000, 0, "balanced"),
        (0.06, 0.068, 10_000, 0, "underfitting"),
        (0.2, 0.21, 200, 0, "underfitting"),
        (0.7, 0.85, 1000, 0, "underfitting"),
    ],
)
def test_the_rules_of_the_verdict(train, validation, count, rise, verdict):
    errors = (Errors(e, e * (1 - e) / count, 0.9) for e in (train, validation))
    assert verdicts.decide(*errors, rise)[0] == verdict


def test_the_page_is_whole_and_names_stay_text(rng, tmp_path):
    x, y = rng.integers(0, 256, (24, 8, 8, 3), dtype="uint8"), np.arange(24) % 3
    body = [layers.Conv2D(2, 1, activation="relu", name="conv")]
    model = kr.regularize(classifier(body=body), mix=L.MixUp())
    model.compile("sgd", kr.losses.SmoothedCrossentropy(from_logits=True), metrics=["accuracy"])
    options = {"validation_data": (x, y), "validation_freq": 2, "verbose": 0}
    history = model.fit(x, y, epochs=4, callbacks=[stop := kr.callbacks.EarlyStopping()], **options)
    if BACKEND != "tensorflow":  # It refuses such names.
        model.name = body[0].name = HOSTILE
    names = [HOSTILE + "0", "_one", "猫"]
    train = kr.data.augmented((x, y), L.RandomErasing(prob=1.0))
    found = D.report(model, history, train, (x, y), path=tmp_path / "r.html", class_names=names)
    assert found.train_error == found.validation_error
    page = Page(found.path)
    assert page.tags.count("svg") == 7 and "script" not in page.tags
    assert all(link.startswith("#") for link in page.links)
    said = [f"Regularization of {model.name}", *names, f"Restored: epoch {stop.best_epoch + 1}"]
    for text in (*said, "RandomErasing(prob=1", "MixUp(alpha=0.2", str(stop.outcome)):
        assert text in page.text
    curve = D.plot_learning_curves(history, ax=axes()).lines[1]
    assert_close(curve.get_xydata().T, [[2, 4], history.history["val_loss"]])


def test_a_regression_gets_a_report_too(rng, tmp_path):
    x, noise = rng.normal(size=(2, 200, 1))
    found = D.report(linear([2]), {}, (x, 2 * x), (x, 2 * x + noise), path=tmp_path / "r.html")
    assert (found.verdict, found.ece) == ("overfitting", None)
    assert_close(np.array([found.train_error, found.validation_error]), [0, np.mean(noise**2)])


def test_each_plot_shows_its_measure_on_the_axes_it_is_given(rng):
    logits, ids = data = sample(rng, (500, 5))
    first, last = (
        linear(np.hstack([np.eye(5), -np.eye(5)]), activation="relu"),
        linear(np.vstack([np.eye(5), -np.eye(5)])),
    )
    model, hidden = (
        keras.Sequential([keras.Input((5,)), first, last]),
        np.hstack([logits, -logits]).clip(0),
    )
    ax = axes()
    assert D.plot_reliability(model, data, ax=ax) is ax
    confidence, accuracy = ax.collections[0].get_offsets().T
    shares = np.array([bar.get_height() for bar in ax.patches])
    assert_close(shares @ np.abs(accuracy - confidence), outside(logits, ids))
    gap = D.plot_gap(model, (logits, logits.argmax(1)), data, ax=axes())
    assert_close(
        np.array([bar.get_height() for bar in gap.patches]),
        [0, 100 * np.mean(logits.argmax(1) != ids)],
    )
    assert [bar.get_width() for bar in D.plot_weight_sparsity(model, ax=axes()).patches] == [80, 80]
    assert [b.get_width() for b in D.plot_activation_sparsity(model, data, ax=axes()).patches] == [
        50
    ]
    ratio = calinski_harabasz_score(hidden, ids)  # (between / 4) / (within / 495)
    assert_close(Measures(model, "data", data).clusters.within_share, 499 / (495 + 4 * ratio))
    points = D.plot_clusters(model, data, ax=axes()).collections
    assert [len(part.get_offsets()) for part in points] == np.bincount(ids).tolist()


def test_a_long_sorted_dataset_is_sampled_evenly():
    x = np.repeat([[1.0, 0.0], [0.0, 1.0]], 15_000, 0)
    data = kr.data.augmented((x, np.zeros(30_000)), [], 500, shuffle=False)
    found = Measures(linear(np.eye(2)), "data", data)
    assert (found.count, found.errors.mean) == (10_000, 0.5)


def test_every_regularizer_in_force_is_listed():
    R, inputs = kr.regularizers, keras.Input((4, 4, 3))
    h = L.DropPath(0.1)(layers.GaussianNoise(0.2)(layers.Dropout(0.0)(inputs)))
    h = layers.Add()([h, layers.Dense(3, activity_regularizer="l1", name="branch")(h)])
    h = layers.GRU(2, recurrent_dropout=0.3)(layers.Reshape((4, -1))(h))
    head = layers.Dense(3, kernel_constraint=kr.constraints.TopK(2), name="head")
    model = kr.regularize(
        keras.Model(inputs, head(h)),
        augment=layers.RandomFlip(),
        mix=L.CutMix(),
        stochastic_depth=0.4,
        dropout=0.5,
        label_noise=0.6,
        penalties={head: R.L2(0.7)},
    )
    optimizer = kr.optimizers.AdamW(weight_decay=0.8, decay_rules={head: 0.9}, use_ema=True)
    model.compile(optimizer, keras.losses.CategoricalCrossentropy(True, label_smoothing=0.25))
    optimizer.build(model.trainable_variables)
    expected = [
        *(("augmentation", "RandomFlip"), ("mixing", "CutMix"), ("stochastic depth", "rate=0.4")),
        *(("dropout", "rate=0.5"), ("label noise", "0.6"), ("penalty", "l2=0.7")),
        *(("noise", "stddev=0.2"), ("stochastic depth", "DropPath"), ("penalty", "L1")),
        *(
            ("dropout", "recurrent_dropout=0.3"),
            ("constraint", "TopK"),
            ("label smoothing", "0.25"),
        ),
        *(("weight decay", "0.8"), ("weight decay", "0.9"), ("weight averaging", "0.99")),
    ]
    for entry, (kind, text) in zip(inventory.in_force(model), expected, strict=True):
        assert entry.kind == kind and text in entry.setting
    assert Measures(model, "data", (np.ones((2, 4, 4, 3)), [0, 1])).clusters.layer == "head"


def test_bad_arguments_are_named(tmp_path):
    data = (np.eye(2), [0, 1])
    good = {"model": linear(np.eye(2)), "history": {}, "train": data, "validation": data}
    bad = {"model": 1, "history": 2, "train": np.eye(2), "validation": None, "class_names": ["a"]}
    for name, value in {**bad, "path": tmp_path / "model.keras"}.items():
        with pytest.raises(ValueError, match=f"`{name}` must"):
            D.report(**{**good, "path": tmp_path / "r.html", name: value})
    assert not list(tmp_path.iterdir())


def test_the_loss_tells_what_kind_of_classifier_it_is(rng):
    logits, ids = sample(rng, temperature=1.0)
    model = linear(np.eye(5), activation="sigmoid")
    model.compile("sgd", "sparse_categorical_crossentropy")
    assert_close(
        Measures(model, "data", (logits, ids)).errors.mean, np.mean(logits.argmax(1) != ids)
    )
    with pytest.raises(ValueError, match="`data` must hold classes from 0 up"):
        Measures(model, "data", (logits, ids + 1))
    model, signs = linear([1.0]), rng.choice([-1, 1], 600)
    model.compile("sgd", "hinge")
    error = Measures(model, "data", (logits[:, :1], signs)).errors.mean
    assert_close(error, np.mean(logits[:, 0] * signs < 0))
