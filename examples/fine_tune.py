"""Fine-tunes a keras.applications network on 1,000 MNIST digits, with stochastic depth."""

import argparse

import keras
import numpy as np
from image_data import mnist

import keras_reg as kr

SIZE = 64


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="imagenet", help="imagenet, none, or a weights file")
    parser.add_argument("--epochs", type=int, default=5, help="for each of the two stages")
    args = parser.parse_args()
    keras.utils.set_random_seed(0)
    train, validation, test = mnist()

    backbone = keras.applications.MobileNetV3Small(
        (SIZE, SIZE, 3),
        include_top=False,
        pooling="avg",
        weights=None if args.weights == "none" else args.weights,
    )
    inputs = keras.Input((28, 28, 1))
    pixels = keras.ops.repeat(keras.layers.Resizing(SIZE, SIZE)(inputs), 3, axis=-1)
    model = keras.Model(inputs, keras.layers.Dense(10)(backbone(pixels)))

    regularized = kr.regularize(
        model, augment=kr.layers.RandomCrop(padding=2), stochastic_depth=0.2, dropout=0.2
    )
    print(regularized.blocks)
    # First the head alone, then everything. As in Keras, a change of `trainable` needs `compile`.
    for backbone.trainable, learning_rate in ((False, 3e-3), (True, 3e-4)):
        regularized.compile(
            kr.optimizers.AdamW(learning_rate, weight_decay=0.05),
            kr.losses.SmoothedCrossentropy(0.1, from_logits=True),
            metrics=["accuracy"],
        )
        stop = kr.callbacks.EarlyStopping(patience=3)
        regularized.fit(*train, epochs=args.epochs, validation_data=validation, callbacks=[stop])

    # `model` has the trained weights, and none of the regularization.
    predicted = model.predict(test[0], verbose=0).argmax(axis=1)
    print(f"Held-out error: {np.mean(predicted != test[1]):.2%}")


if __name__ == "__main__":
    main()
