import keras
import numpy as np
import pytest
from helpers import Spy, array, assert_close, classifier, linear, reloaded, residual_net, steps_seen
from keras import layers
from scipy import special

import keras_reg as kr
from keras_reg import Recipe
from keras_reg.recipes.presets import PRESETS


@pytest.fixture
def images(rng):
    return rng.integers(0, 256, (8, 8, 8, 3), dtype="uint8"), np.arange(8) % 3


def stack(*head, width=3):
    return keras.Sequential([keras.Input((4,)), layers.Dense(width), *head])


def graph(function, width=3):
    inputs = keras.Input((4,))
    return keras.Model(inputs, function(layers.Dense(width)(inputs)))


class Hidden(keras.Model):
    def __init__(self, function, built=True):
        super().__init__()
        self.dense, self.function = layers.Dense(3), function
        if built:
            self(np.zeros((2, 4), "float32"))

    def call(self, x):
        return self.function(self.dense(x))


def test_deit_puts_each_method_in_force():
    model = Recipe.preset("deit").apply(residual_net(), learning_rate=3e-4, metrics=["accuracy"])
    policy, erasing = model.augment
    assert (policy.magnitude, policy.magnitude_stddev, policy.prob) == (0.9, 0.05, 0.5)
    assert (policy.operations, policy.num_ops, erasing.prob) == ("timm", 2, 0.25)
    assert (model.mix.mixup_alpha, model.mix.cutmix_alpha, model.mix.prob) == (0.8, 1.0, 1.0)
    assert [block.rate for block in model.blocks] == [0.05, 0.1]
    assert (model.loss.smoothing, model.optimizer.weight_decay) == (0.1, 0.05)
    assert_close(model.optimizer.learning_rate, 3e-4)


@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_applies(name):
    shape = {"tabular": (5,), "time-series": (16, 2)}.get(name)
    model = Recipe.preset(name).apply(classifier(shape) if shape else residual_net())
    assert model.compiled and model.optimizer.weight_decay > 0
    assert model.augment or model.mix


def test_a_recipe_trains_in_mixed_precision_and_goes_on_after_loading(images, tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    recipe = Recipe.preset("small-images").replace(stochastic_depth=0.2, dropout=0.1, noise=0.1)
    model = recipe.apply(residual_net(activation="softmax"), 1e-2, ["accuracy"], seed=0)
    first = model.fit(*images, verbose=0).history
    assert np.isfinite(first["loss"]).all() and "accuracy" in first
    loaded = reloaded(model, tmp_path)
    assert_close(loaded.train_on_batch(*images)[0], model.train_on_batch(*images)[0], 1e-3)


@pytest.mark.parametrize(
    "field",
    ["crop", "resized_crop", "flip", "trivial_augment", "erasing", "noise", "mixup", "cutmix"],
)
def test_each_strength_alone_changes_what_the_model_sees(field, images):
    value = {"crop": 2, "flip": True}.get(field, 0.9)
    model = Recipe(**{field: value}).apply(classifier(body=[spy := Spy(8)]), seed=0)
    assert (steps_seen(model, spy, *images, epochs=1)[0] != images[0]).any()


def test_scaled_to_zero_it_trains_as_stock_keras_does(images):
    ours, stock = residual_net(), residual_net()
    stock.set_weights(ours.get_weights())
    stock.compile(keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(True))
    for model in (Recipe.preset("deit").scaled(0).apply(ours, 0.01), stock):
        model.fit(*images, epochs=3, shuffle=False, verbose=0)
    for actual, expected in zip(ours.get_weights(), stock.get_weights(), strict=True):
        assert_close(actual, expected, 1e-4)


def test_decay_under_sgd_shrinks_as_that_of_pytorch():
    torch = pytest.importorskip("torch")
    steps, weight = 300, torch.ones(1, requires_grad=True)
    theirs = torch.optim.SGD([weight], 0.1, momentum=0.9, weight_decay=1e-3)
    for _ in range(steps):
        weight.grad = torch.zeros(1)
        theirs.step()
    model = Recipe(weight_decay=1e-3, optimizer="sgd").apply(linear([1.0]), 0.1, loss="mse")
    model.fit(np.zeros((steps, 1)), np.zeros(steps), batch_size=1, verbose=0)
    assert weight.item() < 0.8
    assert_close(model.get_weights()[0], weight.item(), 0.01)


HEADS = {
    "logits": (stack, True),
    "dropout": (lambda: stack(layers.Dropout(0.1), layers.Activation("linear")), True),
    "log-softmax": (lambda: stack(layers.Activation("log_softmax")), True),
    "activation": (lambda: stack(layers.Dense(3, "softmax")), False),
    "layer": (lambda: stack(layers.Softmax(), layers.Identity()), False),
    "nested": (lambda: graph(keras.Sequential([layers.Dense(3, "softmax")])), False),
    "operation": (lambda: graph(keras.ops.softmax), False),
    "lambda": (lambda: stack(layers.Lambda(keras.ops.softmax, (3,))), False),
    "unbuilt": (lambda: keras.Sequential([layers.Dense(3, "softmax")]), False),
    "subclass": (lambda: Hidden(keras.ops.softmax), False),
    "subclass logits": (lambda: Hidden(lambda z: z - 5), True),
}


@pytest.mark.parametrize("head", HEADS)
def test_logits_and_probabilities_are_told_apart(head, rng):
    make, logits = HEADS[head]
    x, y = rng.normal(size=(6, 4)).astype("float32"), np.arange(6) % 3
    model, recipe = make(), Recipe(label_smoothing=0.3)
    with pytest.raises(ValueError, match="must agree"):
        recipe.apply(model, from_logits=not logits)
    with pytest.raises(ValueError, match="by `loss`"):
        recipe.apply(model, loss=keras.losses.SparseCategoricalCrossentropy(not logits))
    loss = recipe.apply(model).loss
    out = array(model(x))
    log_p = special.log_softmax(out, 1) if logits else np.log(out)
    assert_close(loss(y, out), -((0.7 * np.eye(3)[y] + 0.1) * log_p).sum(1).mean(), 1e-4)


def test_small_logits_and_sigmoids_are_told_apart_in_a_subclass():
    small = Hidden(lambda z: z)
    small.set_weights([np.zeros((4, 3)), np.full(3, 0.3)])
    assert Recipe().apply(small).loss.from_logits
    loss = Recipe().apply(Hidden(keras.ops.sigmoid)).loss
    assert isinstance(loss, kr.losses.SmoothedBinaryCrossentropy) and not loss.from_logits
    with pytest.raises(ValueError, match="must agree"):
        Recipe().apply(Hidden(keras.ops.sigmoid), from_logits=True)


def test_a_model_that_does_not_show_its_outputs_must_be_told():
    unclear = graph(lambda z: keras.ops.exp(-z * z - 5))
    with pytest.raises(ValueError, match="`from_logits` must be True or False"):
        Recipe().apply(unclear)
    assert Recipe().apply(unclear, from_logits=False).loss.from_logits is False
    with pytest.raises(ValueError, match="must be built"):
        Recipe().apply(Hidden(keras.ops.softmax, built=False), from_logits=True)


def test_one_unbounded_output_is_not_guessed_and_its_metrics_read_logits():
    with pytest.raises(ValueError, match="a logit or a quantity"):
        Recipe().apply(linear([1.0]))
    metrics = ["accuracy", "auc", "recall", "f1_score"]
    model = Recipe().apply(linear([1.0]), metrics=metrics, from_logits=True)
    found = model.evaluate(
        np.float32([[-3], [-2], [0.2], [2]]), np.float32([[0], [0], [1], [1]]), verbose=0
    )
    assert_close(np.hstack(array(found[1:])), [1, 1, 1, 1])
    for metric in (keras.metrics.AUC(), keras.metrics.Precision(), keras.metrics.BinaryAccuracy()):
        with pytest.raises(ValueError, match="`metrics` must read logits"):
            Recipe().apply(linear([1.0]), metrics=[metric], from_logits=True)


def test_sigmoids_are_separate_labels_and_logits_refuse_several():
    x, y = np.float32([[2, 3, -1]]), np.float32([[1, 1, 0]])
    model = Recipe().apply(linear(np.eye(3), activation="sigmoid"), metrics=["accuracy"])
    expected = np.log1p(np.exp([-2, -3, -1])).mean()
    assert_close(np.array(model.evaluate(x, y, verbose=0)), [expected, 1])
    told = Recipe().apply(linear(np.eye(3)), loss="binary_crossentropy")
    assert_close(told.loss(y, x), expected)
    assert np.isnan(array(Recipe().apply(linear(np.eye(3))).loss(y, x)))


def test_a_compiled_model_keeps_its_loss_metrics_and_learning_rate():
    model = stack()
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(True, ignore_class=-1))
    loss = Recipe(label_smoothing=0.2).apply(model).loss
    assert (loss.smoothing, loss.ignore_class, loss.from_logits) == (0.2, -1, True)
    model.compile(keras.optimizers.Adam(1e-5), "mae", metrics=["mse"])
    applied = Recipe(mixup=0.2).apply(model)
    assert (applied.loss, applied.get_compile_config()["metrics"]) == ("mae", ["mse"])
    assert applied.optimizer.learning_rate.numpy() == pytest.approx(1e-5)
    under_sgd = Recipe(optimizer="sgd").apply(model)
    assert under_sgd.optimizer.learning_rate.numpy() == pytest.approx(0.01)


@pytest.mark.parametrize("recipe", [Recipe(noise=0.1), Recipe(mixup=0.2)])
def test_ids_in_a_column_of_floats_are_not_spoiled(recipe):
    table = keras.Input((3,))
    embedded = layers.Embedding(9, 2)(keras.ops.cast(table[:, 0], "int32"))
    model = keras.Model(table, layers.Dense(3)(layers.Concatenate()([embedded, table[:, 1:]])))
    with pytest.raises(ValueError, match="would change the ids"):
        recipe.apply(model)


@pytest.mark.parametrize("horizon", [(4, 2), (12,)])
def test_signals_take_their_preset_for_forecasts_and_refuse_that_of_images(horizon, rng):
    head = [layers.Flatten(), layers.Dense(int(np.prod(horizon))), layers.Reshape(horizon)]
    model = keras.Sequential([keras.Input((12, 2)), layers.Conv1D(2, 3), *head])
    with pytest.raises(ValueError, match="augments images"):
        Recipe(flip=True).apply(model, loss="mse")
    model = Recipe.preset("time-series").apply(model, loss="mse")
    x, y = (rng.normal(size=(4, *shape)).astype("float32") for shape in ((12, 2), horizon))
    assert np.isfinite(model.train_on_batch(x, y))


def test_a_binary_mask_takes_its_fill_value(images):
    model = keras.Sequential([keras.Input((8, 8, 3)), layers.Conv2D(1, 1, activation="sigmoid")])
    model = Recipe(crop=1, cutmix=1).apply(model, mask_fill_value=0)
    assert np.isfinite(model.train_on_batch(images[0], images[0][..., :1] // 128))


@pytest.mark.parametrize(("scale", "value_range"), [(1.0, (0, 1)), (1 / 255, (0, 255))])
def test_images_on_another_scale_than_their_range_are_refused(images, scale, value_range):
    model = Recipe(flip=True, erasing=0.5).apply(classifier(), value_range=value_range)
    with pytest.raises(ValueError, match="`value_range` must be the black and white"):
        model.fit(images[0] * scale, images[1])


def test_several_inputs_and_outputs(rng):
    inputs = {
        "table": keras.Input((4,), name="table"),
        "word": keras.Input((), dtype="int32", name="word"),
    }
    x = layers.Concatenate()([inputs["table"], layers.Embedding(5, 2)(inputs["word"])])
    model = keras.Model(inputs, {"kind": layers.Dense(3, "softmax")(x), "age": layers.Dense(1)(x)})
    recipe, loss = Recipe(noise=0.1, label_smoothing=0.1), {"kind": "crossentropy", "age": "mse"}
    with pytest.raises(ValueError, match="`input_key` must be"):
        recipe.apply(model, loss=loss, input_key="tabel")
    with pytest.raises(ValueError, match="not ids"):
        recipe.apply(model, loss=loss, input_key="word")
    model = recipe.apply(model, loss=loss, metrics={"kind": ["accuracy"]})
    assert len(model.augment) == 1
    assert (model.loss["kind"].from_logits, model.loss["kind"].smoothing) == (False, 0.1)
    data = {"table": rng.normal(size=(6, 4)), "word": np.arange(6) % 5}
    logs = model.fit(data, {"kind": np.arange(6) % 3, "age": rng.normal(size=6)}, verbose=0).history
    assert np.isfinite(logs["loss"]).all() and any("accuracy" in name for name in logs)


def test_own_layers_penalties_and_a_range_join_the_recipe():
    own = kr.layers.ColorJitter(value_range=(-1, 1))
    model = (
        Recipe.preset("deit")
        .replace(crop=1)
        .apply(residual_net(), value_range=(-1, 1), augment=own, penalties=kr.regularizers.L1(0.1))
    )
    first, crop, policy, _ = model.augment
    assert first is own and list(policy.value_range) == [-1, 1]
    assert (np.ravel(crop.fill_value), np.ravel(policy.fill_value)) == (-1, 0)
    kernels = [w for w in model.get_weights() if w.ndim > 1]
    assert_close(model.losses[0], 0.1 * sum(np.abs(w).sum() for w in kernels))


@pytest.mark.parametrize(
    ("recipe", "arguments", "message"),
    [
        (Recipe(stochastic_depth=0.1), {}, r"replace\(stochastic_depth=0\).*no residual block"),
        (Recipe(label_smoothing=0.1), {"loss": "mse"}, r"replace\(label_smoothing=0\)"),
        (Recipe(flip=True), {}, "augments images"),
        (Recipe(), {"loss": "kl_divergence"}, "must agree"),
        (Recipe(), {"learning_rate": "fast"}, "learning_rate='fast'"),
        (Recipe(), {"optimizer": "sgd"}, "left to the recipe"),
        (Recipe(), {"loss": keras.losses.CategoricalFocalCrossentropy()}, "must agree"),
    ],
)
def test_what_cannot_act_is_an_error(recipe, arguments, message):
    with pytest.raises(ValueError, match=message):
        recipe.apply(stack(), **arguments)
