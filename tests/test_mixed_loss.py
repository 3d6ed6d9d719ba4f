"""The loss and metrics of a mixed training step, against the formula."""

import keras
import numpy as np
import pytest
from helpers import JIT, array, assert_close, tensor
from keras import layers, ops

import keras_reg as kr

L = kr.layers
N = 12
IDS = np.arange(N) % 3
WEIGHT = np.linspace(0.2, 3, N, dtype="float32")


@pytest.fixture
def x(rng):
    return rng.random((N, 6, 8, 2), "float32")


def head(units=3, **options):
    return keras.Sequential(
        [keras.Input((6, 8, 2)), layers.Flatten(), layers.Dense(units, **options)]
    )


class Step:
    """One training step that leaves the weights alone, beside what a twin of its mixer drew."""

    def __init__(self, model, x, y, cls=L.MixUpCutMix, fit=None, **options):
        regularized = kr.regularize(model, mix=cls(seed=1))
        regularized.compile(keras.optimizers.SGD(0.0), jit_compile=JIT, **options)
        history = regularized.fit(x, y, batch_size=N, shuffle=False, verbose=0, **(fit or {}))
        self.logs = {name: values[0] for name, values in history.history.items()}
        self.model = regularized
        mixed, self.mix, _ = cls(seed=1).mix_inputs(tensor(x), [True])
        self.pred, self.share, self.partner = array(
            (model(mixed), self.mix.share, self.mix.partner)
        )

    def each(self, function, y, weight=1.0, pred=None):
        """λ·w_i·f(y_i) + (1 − λ)·w_j·f(y_j), for each sample."""
        pred, weight = self.pred if pred is None else pred, np.broadcast_to(weight, N)
        own, other = (array(function(t, pred)).reshape(N, -1).mean(1) for t in (y, y[self.partner]))
        return self.share * weight * own + (1 - self.share) * weight[self.partner] * other


def crossentropy(y, logits):
    return keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)


def hit(y, pred):
    return (pred.argmax(-1) == y).astype("float32")


@pytest.mark.parametrize("cls", [L.MixUp, L.CutMix, L.MixUpCutMix])
def test_loss_and_metrics_credit_both_labels_and_the_penalty_counts_once(cls, x):
    model = head(kernel_regularizer=keras.regularizers.L2(0.1))
    step = Step(
        model,
        x,
        IDS,
        cls,
        fit={"sample_weight": WEIGHT},
        loss=crossentropy,
        metrics=["accuracy"],
        weighted_metrics=["accuracy"],
    )
    data_loss = step.each(crossentropy, IDS, WEIGHT).mean()
    penalty = 0.1 * np.square(model.get_weights()[0]).sum()
    assert step.logs == pytest.approx(
        {
            "loss": data_loss + penalty,
            "data_loss": data_loss,
            "penalty": penalty,
            "accuracy": step.each(hit, IDS).mean(),
            "weighted_accuracy": step.each(hit, IDS, WEIGHT).sum()
            / step.each(lambda y, p: np.ones(N), IDS, WEIGHT).sum(),
        },
        1e-4,
    )


def test_class_weight_follows_each_label(x):
    step = Step(head(), x, IDS, fit={"class_weight": {0: 1, 1: 5, 2: 0.5}}, loss=crossentropy)
    assert_close(step.logs["loss"], step.each(crossentropy, IDS, np.array([1, 5, 0.5])[IDS]).mean())


@pytest.mark.parametrize(
    ("reduction", "divisor"), [("sum", 1), ("mean", N), ("mean_with_sample_weight", WEIGHT.sum())]
)
def test_the_divisor_is_the_unmixed_batchs(reduction, divisor, x):
    loss = keras.losses.SparseCategoricalCrossentropy(True, reduction=reduction)
    step = Step(head(), x, IDS, fit={"sample_weight": WEIGHT}, loss=loss)
    assert_close(step.logs["loss"], step.each(crossentropy, IDS, WEIGHT).sum() / divisor)


def test_an_ignored_label_adds_nothing_on_either_side(x):
    loss = kr.losses.SmoothedCrossentropy(0, from_logits=True, ignore_class=2)
    step = Step(head(), x, IDS, loss=loss)
    assert_close(step.logs["loss"], step.each(crossentropy, IDS, IDS != 2).sum() / (IDS != 2).sum())


def test_a_loss_that_is_not_linear_is_weighted_rather_than_given_a_blend(x):
    step = Step(head(1), x, WEIGHT, loss="mae", metrics=["mse"])
    assert_close(step.logs["loss"], step.each(lambda y, p: np.abs(y - p[:, 0]), WEIGHT).mean())
    assert_close(step.logs["mse"], step.each(lambda y, p: (y - p[:, 0]) ** 2, WEIGHT).mean())


@pytest.mark.parametrize("as_dict", [True, False])
def test_each_output_has_its_own_loss_and_metrics(as_dict, x):
    inputs = keras.Input((6, 8, 2))
    flat = layers.Flatten()(inputs)
    outputs = [layers.Dense(1, name="value")(flat), layers.Dense(3, "softmax", name="kind")(flat)]
    step = Step(
        keras.Model(inputs, outputs),
        x,
        {"value": WEIGHT[:, None], "kind": IDS} if as_dict else [WEIGHT[:, None], IDS],
        loss={"value": "mse", "kind": "crossentropy"} if as_dict else ["mse", "crossentropy"],
        loss_weights={"value": 0.5, "kind": 2.0} if as_dict else [0.5, 2.0],
        metrics={"kind": ["acc"]},
    )
    value = step.each(keras.losses.mean_squared_error, WEIGHT[:, None], pred=step.pred[0]).mean()
    kind = step.each(crossentropy, IDS, pred=np.log(step.pred[1])).mean()
    accuracy = step.each(hit, IDS, pred=step.pred[1]).mean()
    expected = {"value_loss": value, "kind_loss": kind, "kind_acc": accuracy}
    assert step.logs == pytest.approx({**expected, "loss": 0.5 * value + 2 * kind}, 1e-4)


@pytest.mark.parametrize("cls", [L.MixUp, L.CutMix, L.MixUpCutMix])
def test_each_pixel_of_a_mask_is_scored_against_its_own_source(cls, x, rng):
    masks = rng.integers(0, 3, (N, 6, 8))
    model = keras.Sequential([keras.Input((6, 8, 2)), layers.Dense(3)])
    iou = keras.metrics.MeanIoU(3, sparse_y_pred=False, name="iou")
    step = Step(model, x, masks, cls, loss=crossentropy, metrics=["accuracy", iou])
    blend = np.ones(N) if step.mix.blend is None else array(step.mix.blend)
    own = blend[:, None, None] * (~array(step.mix.box) if step.mix.lines else 1)
    for name, function in (("loss", crossentropy), ("accuracy", hit)):
        a, b = (array(function(m, step.pred)) for m in (masks, masks[step.partner]))
        assert_close(step.logs[name], (own * a + (1 - own) * b).mean())
    iou.reset_state()
    assert_close(
        step.logs["iou"], array(iou(np.where(own >= 0.5, masks, masks[step.partner]), step.pred))
    )


def whole_batch(y, pred):
    return ops.sqrt(ops.mean(ops.square(y - pred)))


@pytest.mark.parametrize("loss", [keras.losses.Dice(), whole_batch], ids=["Dice", "function"])
def test_a_loss_over_the_whole_batch_gets_blended_targets(loss, x):
    y = np.eye(3, dtype="float32")[IDS]
    step = Step(head(activation="softmax"), x, y, loss=loss, metrics=[whole_batch])
    share = step.share[:, None]
    blend = tensor(share * y + (1 - share) * y[step.partner])
    assert_close(step.logs["loss"], array(loss(blend, tensor(step.pred))))
    assert step.logs["whole_batch"] > 0


def test_a_loss_over_the_whole_batch_refuses_class_ids(x):
    with pytest.raises(ValueError, match="one value for the whole batch"):
        Step(head(), x, IDS, loss=lambda y, pred: ops.mean(crossentropy(y, pred)))


def test_evaluation_is_that_of_the_stock_model_name_for_name(x):
    def options():
        m = keras.metrics
        stateful = [m.AUC(name="auc"), m.Precision(name="p"), m.F1Score("macro"), m.R2Score()]
        functions = ["accuracy", "MeanAbsoluteError", keras.losses.log_cosh, lambda y, p: p[:, 0]]
        return {"loss": "bce", "metrics": stateful + functions, "weighted_metrics": ["accuracy"]}

    model, y = head(activation="sigmoid"), np.eye(3, dtype="float32")[IDS]
    step = Step(model, x, y, **options())
    actual = step.model.evaluate(x, y, sample_weight=WEIGHT, return_dict=True, verbose=0)
    model.compile(**options())
    expected = model.evaluate(x, y, sample_weight=WEIGHT, return_dict=True, verbose=0)
    assert actual == pytest.approx(expected, 1e-4)
    share = step.share[:, None]
    positives = (step.pred > 0.5) * (share * y + (1 - share) * y[step.partner])
    assert_close(step.logs["p"], positives.sum() / (step.pred > 0.5).sum())
