import keras
import numpy as np
import pytest
from helpers import assert_close, descend, linear
from matplotlib.figure import Figure

import keras_reg as kr


def test_on_a_quadratic_the_path_is_that_of_the_formula():
    eigenvalues, solution, rate = np.array([0.1, 1, 4, 2]), np.array([3, -2, 1, 0]), 0.1
    x = np.diag(np.sqrt(2 * eigenvalues))  # The Hessian of the MSE is 2·XᵀX / 4.
    model, path = linear(np.zeros(4)), kr.callbacks.RegularizationPath(keep_values=True)
    model.compile(keras.optimizers.SGD(rate), "mse")
    data = (x, x @ solution)
    model.fit(
        *data, epochs=20, validation_data=data, validation_freq=2, callbacks=[path], verbose=0
    )
    expected = (1 - (1 - rate * eigenvalues) ** np.arange(21)[:, None]) * solution
    assert path.steps == list(range(21))
    assert_close(np.array(*path.values.values())[..., 0], expected)
    loss = np.square(expected - solution) @ eigenvalues / 2
    columns = {
        "l1_norm": np.abs(expected).sum(1),
        "l2_norm": np.linalg.norm(expected, axis=1),
        "sparsity": (expected == 0).mean(1),
        "loss": [np.nan, *loss[:-1]],
        "val_loss": [v if t and t % 2 == 0 else np.nan for t, v in enumerate(loss)],
    }
    assert path.history.keys() == columns.keys()
    for name, column in columns.items():
        assert_close(np.array(path.history[name]), column)
    ax = Figure().subplots()
    assert path.plot("values", ax) is ax
    assert_close(np.array([line.get_ydata() for line in ax.lines]).T, expected)
    assert_close(path.plot("loss", Figure().subplots()).lines[1].get_ydata(), loss[2::2])
    with pytest.raises(ValueError, match="`what` must be one of"):
        path.plot("norm")


def test_it_records_chosen_weights_every_n_steps(rng):
    dense = keras.layers.Dense
    model = keras.Sequential([keras.Input((2,)), dense(3, name="a"), dense(1)], name="m")
    x, y = rng.normal(size=(5, 2)), rng.normal(size=5)
    descend(model, "sgd", x, y, 1)
    path = kr.callbacks.RegularizationPath("a", every_n_steps=2)
    model.fit(x, y, batch_size=1, epochs=2, callbacks=[path], verbose=0)
    assert path.steps == [0, 2, 4, 5, 6, 8, 10] and list(path.by_weight) == ["m/a/kernel"]
    assert_close(path.history["l2_norm"][-1], np.linalg.norm(model.get_weights()[0]))
    with pytest.raises(ValueError, match="`weights` names 'b'"):
        model.fit(x, y, callbacks=[kr.callbacks.RegularizationPath("b")], verbose=0)
