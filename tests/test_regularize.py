import keras
import numpy as np
import pytest
from helpers import JIT, Spy, array, assert_close, classifier, steps_seen
from keras import layers

import keras_reg as kr

L = kr.layers


@pytest.fixture
def data(rng):
    """Images whose class is the brightest channel."""
    y = rng.integers(0, 3, 40)
    return (rng.integers(0, 100, (40, 8, 8, 3)) + 150 * np.eye(3)[y][:, None, None]).astype(
        "uint8"
    ), y


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(3)

    def call(self, x):
        return self.dense(keras.ops.mean(keras.ops.cast(x, self.compute_dtype) / 64, (1, 2)))


def functional():
    inputs = keras.Input((8, 8, 3))
    return keras.Model(inputs, classifier()(inputs))


MODELS = {
    "sequential": classifier,
    "unbuilt": lambda: keras.Sequential(classifier().layers),
    "functional": functional,
    "subclassed": Subclassed,
}


def recipe(model, augment=None, **options):
    augment = augment or [L.RandomCrop(padding=1), L.RandomFlip("horizontal")]
    model = kr.regularize(model, augment=augment, mix=L.MixUpCutMix(), seed=0)
    loss = kr.losses.SmoothedCrossentropy(from_logits=True)
    options = {"jit_compile": JIT, **options}
    model.compile(kr.optimizers.AdamW(0.05), loss, metrics=["accuracy"], **options)
    return model


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_each_kind_of_model_learns_shares_its_weights_and_reloads(make, data, tmp_path):
    inner = make()
    model = recipe(inner)
    history = model.fit(*data, batch_size=16, epochs=20, validation_split=0.2, verbose=0).history
    assert history["val_accuracy"][-1] == 1
    assert_close(model.predict(data[0], verbose=0), array(inner(data[0])))

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"Subclassed": Subclassed})
    assert loaded.loss.get_config() == model.loss.get_config()
    for m in (model, loaded):
        m.fit(*data, batch_size=16, shuffle=False, verbose=0)
    for a, b in zip(loaded.get_weights(), model.get_weights(), strict=True):
        assert_close(a, b)


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return 3

    def __getitem__(self, i):
        return self.x[16 * i : 16 * (i + 1)], self.y[16 * i : 16 * (i + 1)]


def tf_data(x, y):
    tf = pytest.importorskip("tensorflow")
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(16)


def data_loader(x, y):
    import torch

    dataset = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    return torch.utils.data.DataLoader(dataset, 16)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (tf_data, {}),
        (Batches, {}),
        (data_loader, {}),
        (Batches, {"steps_per_execution": 2}),
        (Batches, {"jit_compile": False}),
        (Batches, {"jit_compile": False, "run_eagerly": True}),
    ],
    ids=["tf.data", "PyDataset", "DataLoader", "steps_per_execution", "no_jit", "eager"],
)
def test_every_source_and_mode_trains_as_arrays_do(source, options, data):
    if "steps_per_execution" in options and not JIT and keras.version().startswith("3.15"):
        pytest.skip("Keras 3.15 refuses it on PyTorch")
    expected, model = (
        recipe(classifier(kernel_initializer="zeros"), **given) for given in ({}, options)
    )
    model.fit(source(*data), epochs=2, shuffle=False, verbose=0)
    expected.fit(*data, batch_size=16, epochs=2, shuffle=False, verbose=0)
    assert_close(model.get_weights()[0], expected.get_weights()[0], 1e-3)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_the_recipe_learns_under_mixed_precision(policy, data):
    keras.config.set_dtype_policy(policy)
    inner = functional()
    keras.config.set_dtype_policy("float32")
    model = recipe(inner, L.RandAugment(num_ops=1))
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer) == (
        "_float16" in policy
    )
    model.fit(*data, batch_size=20, epochs=15, verbose=0)
    assert model.evaluate(*data, verbose=0)[1] == 1


def spied(seed, augment):
    spy = Spy(40)
    model = kr.regularize(classifier(body=[spy]), augment=augment, seed=seed)
    model.compile(keras.optimizers.SGD(0.0), "crossentropy", jit_compile=JIT)
    return model, spy


@pytest.mark.parametrize(
    "augment",
    [
        lambda: L.RandomCrop(padding=2),
        lambda: [layers.RandomFlip(), layers.RandomBrightness(0.2)],
        lambda: keras.Sequential([L.RandomFlip("vertical"), layers.RandomContrast(0.5)]),
    ],
    ids=["ours", "stock", "Sequential"],
)
def test_draws_are_fresh_each_step_and_follow_the_seed(augment, data):
    first, again, other = (steps_seen(*spied(seed, augment()), *data) for seed in (0, 0, 1))
    assert_close(again, first)
    for different in (data[0], first[1], *other):
        assert np.abs(first[0] - different).mean() > 1


def test_stock_layers_do_not_wrap_uint8_around(data):
    white = np.full_like(data[0], 250)
    (seen,) = steps_seen(*spied(0, layers.RandomBrightness(0.1)), white, data[1], epochs=1)
    assert 250 - 25.5 <= seen.min() < 245 and seen.max() == 255


@pytest.mark.parametrize("flip", [L.RandomFlip, layers.RandomFlip])
def test_the_first_axis_is_always_the_batch(flip):
    spy = Spy(16)
    model = kr.regularize(classifier((12, 4), body=[spy]), augment=flip("vertical"))
    model.compile("sgd", "mse")
    x = np.broadcast_to(np.arange(16, dtype="float32")[:, None, None], (16, 12, 4))
    for seen in steps_seen(model, spy, x, np.zeros((16, 3)), epochs=6):
        assert_close(seen, x)


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("make", [classifier, functional])
def test_weights_files_fit_the_wrapper_and_the_model_alike(make, tmp_path):
    for source, target in ((recipe(make()), make()), (make(), recipe(make()))):
        source.save_weights(tmp_path / "checkpoint.weights.h5")
        target.load_weights(tmp_path / "checkpoint.weights.h5")
        np.testing.assert_equal(target.get_weights(), source.get_weights())


def test_a_flattened_mask_is_never_left_behind(data):
    model = kr.regularize(classifier(classes=64), augment=L.RandomFlip("vertical"))
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="would stay in place"):
        model.fit(data[0], data[0][..., 0].reshape(-1, 64), verbose=0)


def test_a_layers_own_seed_wins(data):
    (seen,) = steps_seen(*spied(0, L.RandomCrop(padding=2, seed=9)), *data, epochs=1)
    assert_close(seen, array(L.RandomCrop(padding=2, seed=9)(data[0])))


def test_stock_warps_train_and_their_random_state_is_saved(data, tmp_path):
    model = recipe(classifier(), [layers.RandomRotation(0.1)], jit_compile="auto")
    assert model.jit_compile == (keras.backend.backend() == "jax")
    model.fit(*data, batch_size=40, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded.train_on_batch(*data), model.train_on_batch(*data), 1e-4)


def test_nothing_is_augmented_outside_the_training_step(data):
    inner = classifier()
    model = recipe(inner)
    expected = array(inner(data[0]))
    for out in (model(data[0]), model(data[0], training=True), model.predict(data[0], verbose=0)):
        assert_close(out, expected)
    assert_close(model.evaluate(*data, verbose=0)[0], array(model.loss(data[1], expected)))
    model.summary()
    assert model.layers == inner.layers
    assert model.get_layer(index=-1) is inner.layers[-1] and model.input_shape == inner.input_shape


def test_a_compiled_model_stays_compiled(data):
    inner = classifier()
    inner.compile("sgd", lambda y, pred: keras.ops.square(pred[:, 0] - y), metrics=["accuracy"])
    model = kr.regularize(inner, mix=L.MixUp())
    assert model.optimizer is inner.optimizer
    assert model.fit(*data, verbose=0).history.keys() == {"loss", "accuracy"}


def test_grey_images_without_a_channel_axis_are_cut_in_two_dimensions():
    spy = Spy(16)
    model = kr.regularize(classifier((8, 8, 1), body=[spy]), mix=L.CutMix(seed=0))
    model.compile(keras.optimizers.SGD(0.0), "mse")
    x = np.broadcast_to(np.arange(16, dtype="uint8")[:, None, None], (16, 8, 8))
    (seen,) = steps_seen(model, spy, x, np.zeros((16, 3)), epochs=1)
    assert_close(seen, array(L.CutMix(seed=0)(x[..., None], np.zeros(16))[0]))


def two_towers(shape, spies):
    inputs = {
        "image": keras.Input((4, 4, 1), name="image"),
        "other": keras.Input(shape, name="other"),
    }
    parts = [layers.Flatten()(spy(x)) for spy, x in zip(spies, inputs.values(), strict=True)]
    return keras.Model(inputs, layers.Dense(1)(layers.Concatenate()(parts)))


@pytest.mark.parametrize(
    ("shape", "keyed", "changed"), [((5,), False, [True, False]), ((4, 4, 1), True, [False, True])]
)
def test_augment_finds_its_input(shape, keyed, changed, rng, tmp_path):
    spies, flip = [Spy(8), Spy(8)], L.RandomFlip("vertical", seed=0)
    model = kr.regularize(two_towers(shape, spies), augment={"other": flip} if keyed else flip)
    model.compile("sgd", "mse")
    x = {"image": rng.random((8, 4, 4, 1), "float32"), "other": rng.random((8, *shape), "float32")}
    model.train_on_batch(x, np.zeros(8))
    assert [
        (spy.seen.numpy() != v).any() for spy, v in zip(spies, x.values(), strict=True)
    ] == changed
    with keras.saving.custom_object_scope({"Spy": Spy}):
        clone = type(model).from_config(model.get_config())
    assert clone.get_config()["augment"][0][0] == ("other" if keyed else None)


@pytest.mark.parametrize(("key", "message"), [(None, "must name its input"), ("imgae", "'imgae'")])
def test_augment_refuses_to_guess_its_input(key, message):
    model = two_towers((4, 4, 1), [layers.Identity(), layers.Identity()])
    model = kr.regularize(model, augment={key: L.RandomFlip("vertical")})
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match=message):
        model.train_on_batch(dict.fromkeys(["image", "other"], np.zeros((2, 4, 4, 1))), np.zeros(2))


@pytest.mark.parametrize("name", ["int32", "float32", "uint8"])
def test_token_ids_are_never_blended(name):
    inner = keras.Sequential([keras.Input((4,)), layers.Embedding(9, 2), layers.Flatten()])
    model = kr.regularize(inner, mix=L.MixUp())
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="manifold mixup"):
        model.fit(np.ones((4, 4), name), np.ones((4, 8)), verbose=0)


@pytest.mark.parametrize(
    "method", ["train_step", "compute_loss", "compute_metrics", "test_step", "fit"]
)
def test_a_models_own_training_code_is_refused(method):
    with pytest.raises(ValueError, match=f"`{method}`.*Custom overrides it"):
        kr.regularize(type("Custom", (Subclassed,), {method: lambda self: None})())
    model = classifier()
    setattr(model, method, lambda: None)
    with pytest.raises(ValueError, match=f"`{method}`"):
        kr.regularize(model)


def test_it_is_refused_as_a_part_of_another_model():
    with pytest.raises(ValueError, match="outermost model"):
        keras.Sequential([keras.Input((8, 8, 3)), recipe(classifier()), layers.Softmax()])


def test_an_error_in_the_first_step_loses_no_weights(data):
    model = recipe(classifier(), L.RandAugment())
    before = model.get_weights()
    with pytest.raises(ValueError, match="value_range"):
        model.fit(data[0] / 255, data[1], verbose=0)
    np.testing.assert_equal(model.get_weights(), before)
    assert np.isfinite(model.fit(*data, verbose=0).history["loss"])


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_an_optimizer_taken_over_from_the_model_is_saved(policy, data, tmp_path):
    keras.config.set_dtype_policy(policy)
    inner = functional()
    inner.compile("adam", keras.losses.SparseCategoricalCrossentropy(True))
    model = kr.regularize(inner, mix=L.MixUp())
    model.fit(*data, batch_size=4, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for a, b in zip(loaded.optimizer.variables, model.optimizer.variables, strict=True):
        assert_close(a, b.numpy())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"model": layers.Dense(1)}, "`model` must be a Keras model"),
        (lambda: {"model": kr.regularize(classifier())}, "regularized already"),
        (lambda: {"augment": [L.RandAugment]}, "`augment` must be a Keras layer"),
        (lambda: {"augment": [L.MixUp()]}, "labels unmixed"),
        (lambda: {"augment": layers.Pipeline([layers.CutMix()])}, "labels unmixed"),
        (lambda: {"mix": layers.MixUp()}, "`mix` must be"),
        (lambda: {"seed": "0"}, "`seed` must be"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        kr.regularize(**{"model": classifier(), **options()})
