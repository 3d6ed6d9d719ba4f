import keras
import numpy as np
import pytest
from helpers import JIT, Spy, array, assert_chance, assert_close, linear, reloaded, steps_seen
from keras import layers

import keras_reg as kr

ManifoldMixUp = kr.layers.ManifoldMixUp
ROWS = np.eye(4, dtype="float32")


@keras.saving.register_keras_serializable("tests")
def squared(x):
    return x * x


def square(name):
    """Has a kernel, and does not commute with mixing."""
    return layers.Dense(4, squared, kernel_initializer="identity", name=name)


def frozen(model, loss="mse", **kwargs):
    model = kr.regularize(model, **kwargs)
    model.compile(keras.optimizers.SGD(0.0), loss, jit_compile=JIT)
    return model


def test_each_step_mixes_at_one_point_and_weights_the_loss_by_its_share():
    spy = Spy(4)
    model = keras.Sequential([keras.Input((4,)), square("a"), square("b"), spy, linear(ROWS)])
    model = frozen(model, mix=ManifoldMixUp(5.0, "a|b"))
    assert model.mixing_points == ["input", "a", "b"]
    points = []
    for _ in range(1100):
        loss, seen = model.train_on_batch(ROWS, ROWS), spy.seen.numpy()
        # The rows held λ and 1 − λ before the squares that followed the point.
        roots = [seen ** (1 / power) for power in (4, 2, 1)]
        (point,) = [i for i, root in enumerate(roots) if np.allclose(root.sum(1), 1, atol=1e-3)]
        errors = ((seen[:, None] - ROWS[None]) ** 2).mean(-1)
        assert loss == pytest.approx((roots[point] * errors).sum(1).mean(), abs=1e-5)
        points.append(point)
    for point in range(3):
        assert_chance(np.equal(points, point), 1 / 3)


def test_what_bypasses_a_named_point_is_mixed_with_it(tmp_path):
    inputs, spy = keras.Input((4,)), Spy(4)
    h = square("a")(inputs)
    inner = square("inner")(h)
    joined = spy(layers.Concatenate()([inputs, h, inner, h + square("last")(inner)]))
    model = kr.regularize(
        keras.Model(inputs, layers.Dense(4)(joined)), mix=ManifoldMixUp(5.0, ["a", "inner"])
    )
    model = reloaded(model, tmp_path)
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=JIT)
    powers = set()
    for seen in steps_seen(model, model.model.get_layer(spy.name), ROWS, ROWS, 20):
        shares, h, inner, _ = np.split(seen, 4, 1)
        assert_close(shares.sum(1), 1)
        assert (shares > 0).sum() == 8
        each = [[p for p in (1, 2, 4) if np.allclose(v, shares**p, atol=1e-6)] for v in (h, inner)]
        powers.add(str(each))
    assert powers == {"[[2], [4]]", "[[1], [2]]", "[[1], [1]]"}


def test_a_point_inside_a_dropped_branch_is_mixed_before_the_subset_is_taken():
    inputs, spy = keras.Input((4,)), Spy(4)
    same = [layers.Dense(4, kernel_initializer="identity", name=name) for name in "ab"]
    model = keras.Model(inputs, spy(inputs + same[1](same[0](inputs))))
    model = frozen(model, mix=ManifoldMixUp(5.0, same[0], seed=0), stochastic_depth=0.5)
    reference = frozen(model.model, mix=ManifoldMixUp(5.0, same[0], seed=0))
    pairs = (steps_seen(each, spy, ROWS, ROWS, 6) for each in (model, reference))
    for seen, whole in zip(*pairs, strict=True):
        assert_close(np.sort(seen.sum(1)), [1, 1, 3, 3])
        assert_close(seen / seen.sum(1, keepdims=True), whole / 2)


@pytest.mark.parametrize("explicit_mask", [False, True])
def test_text_is_mixed_after_its_embedding_under_the_union_of_the_masks(explicit_mask):
    tokens, spy = keras.Input((3,), dtype="int32"), Spy(2)
    h = layers.Embedding(4, 4, "identity", mask_zero=not explicit_mask, name="embedding")(tokens)
    mask = {"mask": keras.ops.not_equal(tokens, 0)} if explicit_mask else {}
    model = keras.Model(tokens, spy(layers.GlobalAveragePooling1D()(h, **mask)))
    model = frozen(model, mix=ManifoldMixUp(5.0, "embedding"))
    x = np.array([[1, 0, 0], [2, 3, 0]])
    for seen in steps_seen(model, spy, x, ROWS[:2]):
        share = 2 * seen[:, 1:2]
        assert ((share > 0) & (share < 1)).all()
        assert_close(seen, np.hstack([share, share, 1 - share, 1 - share]) / 2)
    assert_close(array(model(x)), [[0, 1, 0, 0], [0, 0, 0.5, 0.5]])


class Lookup(keras.Layer):
    def call(self, h, ids):
        return h * keras.ops.cast(ids, "float32")


def test_points_that_cannot_be_mixed_are_refused():
    x, ids = keras.Input((4,)), keras.Input((4,), dtype="int32", name="ids")
    model = keras.Model(
        [x, ids], square("c")(square("b")(Lookup(name="lookup")(square("a")(x), ids)))
    )
    with pytest.raises(ValueError, match="cannot mix after a: lookup reads int32 ids"):
        kr.regularize(model, mix=ManifoldMixUp(layers="a"))
    assert kr.regularize(model, mix=ManifoldMixUp()).mixing_points == ["lookup", "b"]
    with pytest.raises(ValueError, match="'d', which matches no layer"):
        kr.regularize(model, mix=ManifoldMixUp(layers="d"))
    with pytest.raises(ValueError, match="needs the model's graph"):
        kr.regularize(keras.Sequential([layers.Dense(1)]), mix=ManifoldMixUp())
    with pytest.raises(ValueError, match="works only as"):
        ManifoldMixUp()(ROWS, ROWS)
    with pytest.raises(ValueError, match="`layers`"):
        ManifoldMixUp(layers=[layers.Dense])


@pytest.mark.parametrize("batch_size", [None, 4])
def test_frames_that_are_folded_into_the_batch_are_no_point(batch_size):
    inputs = keras.Input((2, 4), batch_size)
    h = square("b")(square("a")(keras.ops.reshape(inputs, (-1, 4))))
    model = keras.Model(inputs, square("c")(keras.ops.reshape(h, (-1, 8))))
    assert not {"a", "b"} & set(kr.regularize(model, mix=ManifoldMixUp()).mixing_points)
    with pytest.raises(ValueError, match="after a: a tensor there has several rows"):
        kr.regularize(model, mix=ManifoldMixUp(layers="a"))
