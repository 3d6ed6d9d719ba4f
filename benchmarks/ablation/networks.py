"""The networks of the tasks, other than the quickstart's. Each returns logits."""

import keras
from keras import layers


def mlp(shape, outputs):
    hidden = [layers.Dense(256, activation="relu") for _ in range(2)]
    return keras.Sequential([keras.Input(shape), *hidden, layers.Dense(outputs)])


def _norm(**arguments):
    return layers.BatchNormalization(momentum=0.9, **arguments)


def signal_cnn(shape, outputs):
    body = [
        layer
        for channels in (32, 64, 64)
        for layer in (layers.Conv1D(channels, 7, 2, "same", use_bias=False), _norm(), layers.ReLU())
    ]
    head = [layers.GlobalAveragePooling1D(), layers.Dense(outputs)]
    return keras.Sequential([keras.Input(shape), *body, *head])


def preactivation_resnet20(shape, outputs):
    def convolution(channels, size, stride=1):
        return layers.Conv2D(channels, size, stride, "same", use_bias=False)

    inputs = keras.Input(shape)
    x = convolution(16, 3)(layers.Rescaling(1 / 255)(inputs))
    for channels in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        stride = channels // x.shape[-1]
        active = layers.ReLU()(_norm()(x))
        branch = layers.ReLU()(_norm()(convolution(channels, 3, stride)(active)))
        shortcut = x if stride == 1 else convolution(channels, 1, stride)(active)
        x = layers.Add()([shortcut, convolution(channels, 3)(branch)])
    x = layers.GlobalAveragePooling2D()(layers.ReLU()(_norm()(x)))
    return keras.Model(inputs, layers.Dense(outputs)(x))


def pretrained_resnet18(shape, outputs):
    """With the ImageNet weights of timm's `resnet18.a1_in1k`, on grey images enlarged to 64²."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def unit(x, convolution, norm, stride=1):
        kernel = stored[f"{convolution}.weight"].transpose(2, 3, 1, 0)
        parts = (
            layers.Conv2D(kernel.shape[3], len(kernel), stride, use_bias=False),
            _norm(epsilon=1e-5),
        )
        x = parts[1](parts[0](layers.ZeroPadding2D(len(kernel) // 2)(x)))
        parts[0].set_weights([kernel])
        names = ("weight", "bias", "running_mean", "running_var")
        parts[1].set_weights([stored[f"{norm}.{name}"] for name in names])
        return x

    inputs = keras.Input(shape)
    x = layers.Resizing(64, 64)(layers.Rescaling(1 / 57.6, -2.0)(inputs))
    x = layers.ReLU()(unit(layers.Concatenate()([x] * 3), "conv1", "bn1", 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for block in (f"layer{stage}.{i}" for stage in range(1, 5) for i in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in stored else 1
        branch = layers.ReLU()(unit(x, f"{block}.conv1", f"{block}.bn1", stride))
        branch = unit(branch, f"{block}.conv2", f"{block}.bn2")
        if stride > 1:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = layers.ReLU()(layers.Add()([x, branch]))
    return keras.Model(inputs, layers.Dense(outputs)(layers.GlobalAveragePooling2D()(x)))
