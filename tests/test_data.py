"""`kr.data.augmented`."""

import gc
import itertools
import json
import types
import weakref

import keras
import numpy as np
import pytest
from helpers import BACKEND, array, assert_close, classifier, run_python

import keras_reg as kr

L = kr.layers
IDS = np.arange(22)
#: Each image is one picture, with its sample's number in the last channel.
X = np.tile(np.random.default_rng(0).integers(1, 256, (8, 8, 3), dtype="uint8"), (22, 1, 1, 1))
X[..., 2] = IDS[:, None, None]


class Batches(keras.utils.PyDataset):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.ended = 0

    def __len__(self):
        return 6

    def __getitem__(self, i):
        return X[4 * i : 4 * i + 4], IDS[4 * i : 4 * i + 4]

    def on_epoch_end(self):
        self.ended += 1


def tf_data():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices({"images": X, "labels": IDS}).batch(4)


def loader(workers=0):
    from torch.utils.data import DataLoader

    return DataLoader(list(zip(X, IDS, strict=True)), 4, num_workers=workers)


def grain_data():
    import grain

    return grain.MapDataset.source(list(zip(X, IDS, strict=True))).batch(4)


SOURCES = {
    "arrays": lambda: (X, IDS.tolist()),
    "dict": lambda: {"images": keras.ops.array(X), "labels": IDS},
    "PyDataset": Batches,
    "PyDataset, threads": lambda: Batches(workers=3, max_queue_size=2),
    "PyDataset, processes": lambda: Batches(workers=2, use_multiprocessing=True),
    "tf.data": tf_data,
    "tf.data, filtered": lambda: tf_data().filter(lambda batch: True),
    "DataLoader": loader,
    "DataLoader, workers": lambda: loader(2),
    "Grain": grain_data,
    "Grain, iterable": lambda: grain_data().to_iter_dataset(),
}
pytestmark = pytest.mark.filterwarnings("ignore:os.fork")


def make(name="arrays", seed=0, steps=None, **options):
    size = {"batch_size": 4} if name in ("arrays", "dict") else {}
    steps = steps or [L.RandomCrop(padding=2), L.MixUp(num_classes=22)]
    return kr.data.augmented(
        SOURCES[name](), steps, seed=seed, **{"shuffle": False, **size, **options}
    )


def epoch(data):
    return [np.concatenate(part) for part in zip(*array(list(data)), strict=True)]


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_gives_the_same_epochs_whatever_its_workers(name):
    data, expected = make(name), make()
    assert len(data) == 6
    np.testing.assert_equal([epoch(data), epoch(data)], [epoch(expected), epoch(expected)])


def test_draws_are_fresh_for_each_batch_and_epoch_and_follow_the_seed():
    def epochs(seed, own=None, start=0):
        data = make(
            seed=seed, steps=[L.RandomCrop(padding=2, seed=own), keras.layers.RandomBrightness(0.1)]
        )
        data.epoch = start
        return np.array([epoch(data)[0][:20, ..., 0] for _ in range(start, 2)])

    first = epochs(0)
    assert len(np.unique(first.reshape(10, -1), axis=0)) == 10
    np.testing.assert_array_equal(epochs(0), first)
    np.testing.assert_array_equal(epochs(0, start=1)[0], first[1])
    assert not np.array_equal(epochs(1), first) and not np.array_equal(epochs(None), epochs(None))
    own = [epoch(make(seed=seed, steps=L.RandomCrop(padding=2, seed=5))) for seed in (0, 1)]
    np.testing.assert_equal(*own)


def test_labels_are_mixed_as_the_images_are():
    x, y = epoch(make(steps=L.MixUpCutMix(num_classes=22), shuffle=True))
    assert (y.max(1) < 1).any() and np.abs(x[..., 2].mean((1, 2)) - y @ IDS).max() <= 0.5


@pytest.mark.parametrize("name", ["arrays", "PyDataset"])
def test_each_epoch_has_every_sample_once_in_a_new_order(name):
    data = make(name, steps=L.RandomFlip("vertical"), shuffle=None)
    (x, first), (_, second) = epoch(data), epoch(data)
    assert sorted(first) == sorted(second) == list(IDS) and list(first) != list(second)
    np.testing.assert_array_equal(x[:, 0, 0, 2], first)


def test_inputs_without_targets_keep_their_order_for_predict():
    model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.GlobalAveragePooling2D()])
    assert_close(
        model.predict(kr.data.augmented(X, L.RandomFlip("vertical"), 4), verbose=0)[:, 2], IDS
    )


class Log(keras.Layer):
    """Keeps the sum of each batch that it is trained on."""

    def build(self, shape):
        self.sums = self.add_weight((12,), "zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.sums.assign(keras.ops.concatenate([self.sums[1:], keras.ops.sum(x)[None]]))
        return x


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("arrays", {"epochs": 2}),
        ("DataLoader", {"epochs": 2, "shuffle": False}),
        ("tf.data", {"epochs": 4, "steps_per_epoch": 3}),
    ],
)
def test_fit_sees_the_batches_that_a_loop_does(name, options):
    log, data = Log(), make(name)
    model = classifier(classes=22, body=[log])
    model.compile("sgd", keras.losses.CategoricalCrossentropy(from_logits=True))
    model.fit(make(name), verbose=0, **options)
    assert_close(log.sums, [array(x).sum() for _ in range(2) for x, _ in data])


def test_predict_starts_from_the_first_batch_after_half_an_epoch():
    data = make("DataLoader", steps=L.RandomFlip("vertical"))
    pooled = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.GlobalAveragePooling2D()])
    model = keras.Sequential([pooled, keras.layers.Dense(1)])
    model.compile("sgd", "mae")
    for passes in (1, 2):
        model.fit(data, steps_per_epoch=2, verbose=0)
        assert data.epoch == passes
    assert_close(pooled.predict(data, verbose=0)[:, 2], IDS)


def test_indexing_gives_the_batches_of_a_loop():
    data, expected = make("Grain"), make()
    first = array(list(expected))
    np.testing.assert_equal(array([data[3], data[1], data[1]]), [first[3], first[1], first[1]])
    np.testing.assert_equal(array([data[i] for i in range(6)]), first)
    np.testing.assert_equal(array([data[i] for i in range(6)]), array(list(expected)))
    with pytest.raises(IndexError):
        data[6]


@pytest.mark.parametrize("source", [tf_data, grain_data])
def test_an_endless_source_goes_on_where_it_stopped(source):
    flip = L.RandomFlip("vertical")
    endless = kr.data.augmented(source().repeat(), flip)
    assert endless.num_batches is None and len(list(itertools.islice(endless, 8))) == 8
    data = kr.data.augmented(source().repeat(), flip, length=4)
    assert len(data) == 4
    assert [*epoch(data)[1], *epoch(data)[1]] == [*IDS, *IDS[:8]]


def test_a_py_datasets_hooks_run():
    source = Batches()
    data = kr.data.augmented(source, L.RandomFlip("vertical"))
    before = source.ended
    epoch(data), epoch(data)
    assert source.ended == before + 2


@pytest.mark.parametrize("workers", [1, 2])
def test_it_streams(workers):
    alive = weakref.WeakValueDictionary()

    class Long(keras.utils.PyDataset):
        num_batches = 100

        def __getitem__(self, i):
            alive[i] = x = X[:4].copy()
            return x, IDS[:4]

    most = 0
    for i, _ in enumerate(
        kr.data.augmented(Long(workers, max_queue_size=3), L.RandomFlip("vertical"))
    ):
        if i == 80:
            gc.collect()
            most = max(most, len(alive))
    assert most <= 6


def test_schedules_count_batches():
    ramp = keras.optimizers.schedules.PiecewiseConstantDecay([7], [0.0, 1.0])
    data = make(steps=L.RandomErasing(prob=ramp))
    erased = [(array(x)[..., 0] == 0).any() for _ in range(2) for x, _ in data]
    assert erased == [False] * 8 + [True] * 4


def test_several_inputs_and_weights():
    x, weight = {"photo": X, "other": X}, np.arange(22, dtype="float32")
    data = kr.data.augmented(
        (x, IDS, weight), [{"photo": L.RandomCrop(padding=2)}], 22, shuffle=False
    )
    ((out, y, w),) = array(list(data))
    np.testing.assert_equal((out["other"], y, w), (X, IDS, weight))
    assert not np.array_equal(out["photo"], X)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (lambda: iter([(X, IDS)]), {}, "`source` must be arrays"),
        (lambda: "folder", {}, "`source` must be arrays"),
        (lambda: (X, IDS[:3]), {}, "one row for each sample"),
        (lambda: tf_data().unbatch(), {}, "one row for each sample of a batch"),
        (lambda: tf_data().take(0), {}, "at least one batch"),
        (lambda: {"image": X, "label": IDS}, {}, r"Received: keys \['image', 'label'\]"),
        (loader, {"batch_size": 4}, "`batch_size` must be None"),
        (loader, {"shuffle": True}, "`shuffle` must be None"),
        (lambda: (X, IDS), {"batch_size": 0}, "`batch_size`"),
        (lambda: (X[0], X[0, ..., 0]), {}, "Batch the data"),
        (lambda: (X.transpose(0, 3, 1, 2), IDS), {}, "Pass `data_format`"),
        (lambda: (X, IDS), {"steps": [L.RandAugment]}, "`steps` must be Keras layer instances"),
        (lambda: (X, IDS), {"steps": keras.layers.MixUp()}, "labels unmixed"),
        (lambda: (X, IDS), {"steps": L.ManifoldMixUp()}, "`regularize` alone"),
        (lambda: (X, IDS), {"steps": L.MixUp()}, "num_classes"),
        (lambda: X, {"steps": L.MixUp()}, "needs inputs and targets"),
    ],
)
def test_bad_input_is_refused_at_once(source, options, message):
    with pytest.raises(ValueError, match=message):
        kr.data.augmented(source(), **{"steps": L.RandomFlip("vertical"), **options})


def test_workers_belong_to_the_source():
    with pytest.raises(ValueError, match="to the source"):
        make().workers = 4


def test_a_new_process_gives_the_same_draws_without_the_other_frameworks():
    from test_package import HIDE

    code = HIDE.format(names={"tensorflow", "jax", "torch", "grain"} - {BACKEND}) + (
        "import keras, numpy as np, keras_reg as kr\n"
        "x = np.arange(96, dtype='uint8').reshape(6, 4, 4)\n"
        "data = kr.data.augmented((x, np.zeros(6)), kr.layers.RandomCrop(padding=1), 3, seed=4)\n"
        "out = [keras.ops.convert_to_numpy(x).tolist() for x, _ in data]\n"
    )
    scope = {}
    exec(code[code.index("import keras,") :], scope)
    assert json.loads(run_python(code + "print(out)")) == scope["out"]


def test_dataset_map_works_or_names_the_alternative():
    steps = keras.layers.Pipeline([L.RandomFlip("vertical"), L.MixUp(num_classes=22)])
    if BACKEND == "tensorflow":
        assert next(iter(tf_data().map(steps)))["labels"].shape == (4, 22)
        return
    for layer in (*steps.layers, steps):
        with pytest.raises(ValueError, match=r"kr\.data\.augmented"):
            tf_data().map(layer)


@pytest.mark.skipif(BACKEND != "torch", reason="JAX and TensorFlow do not run in a forked process")
def test_a_layer_called_in_forked_workers_never_repeats_its_draws():
    from torch.utils.data import DataLoader

    crop = L.RandomCrop(padding=2, seed=0)
    data = DataLoader([X] * 4, None, num_workers=2, collate_fn=crop)
    assert len({array(x).tobytes() for _ in range(2) for x in data}) == 8


def test_each_process_of_a_distribution_gets_its_share_of_the_batches(monkeypatch):
    expected = array(list(make()))
    for shard in (0, 1):
        data = make()
        spread = types.SimpleNamespace(
            auto_shard_dataset=True, num_data_shards=2, data_shard_id=shard
        )
        with monkeypatch.context() as patch:
            patch.setattr(keras.distribution, "distribution", lambda spread=spread: spread)
            data.on_epoch_begin()
            np.testing.assert_equal(array([data[i] for i in (5, 0, 3)]), expected[shard::2])
