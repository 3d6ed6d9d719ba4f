"""Each policy and image operation, called on a batch of `uint8` images."""

import keras
import PIL.Image
import timm.data
import torch
from timm.data.auto_augment import augment_and_mix_transform
from timm.data.random_erasing import RandomErasing
from torchvision.transforms import AutoAugmentPolicy, v2

import keras_reg as kr
from benchmarks.timing import BACKEND, photos, race, report, traced, wait

L, stock = kr.layers, keras.layers
SIZES = [
    (256, 32, 32, 3),
    (64, 224, 224, 3),
    (64, 28, 28, 1),
    (100, 97, 131, 3),
    (2, 384, 384, 3),
]


def cases(height, width, channels):
    """Name -> our layer, and the peers that do the same job: timm, torchvision, stock Keras."""
    options = {"img_mean": (0,) * channels, "translate_const": int(0.45 * width)}
    nearest = {**options, "interpolation": PIL.Image.Resampling.NEAREST}
    bilinear = {**options, "interpolation": PIL.Image.Resampling.BILINEAR}
    deit = {"magnitude": 0.9, "magnitude_stddev": 0.05, "prob": 0.5, "operations": "timm"}

    def auto(name, timm_policy=None):
        return L.AutoAugment(name), timm_policy, v2.AutoAugment(AutoAugmentPolicy(name)), None

    return {
        # timm's magnitudes run to 10. By default it skips each operation half the time.
        "RandAugment": (
            L.RandAugment(),
            timm.data.rand_augment_transform("rand-m3-n2", dict(options)),
            v2.RandAugment(),
            stock.RandAugment(num_ops=2, factor=0.3),
        ),
        "rand-m9-mstd0.5-inc1": (
            L.RandAugment(**deit, interpolation="bilinear"),
            timm.data.rand_augment_transform("rand-m9-mstd0.5-inc1", dict(bilinear)),
            None,
            None,
        ),
        "TrivialAugment": (L.TrivialAugment(), None, v2.TrivialAugmentWide(), None),
        "AutoAugment imagenet": auto(
            "imagenet", timm.data.auto_augment_transform("original", nearest)
        ),
        "AutoAugment cifar10": auto("cifar10"),
        "AutoAugment svhn": auto("svhn"),
        "AugMix": (
            L.AugMix(),
            augment_and_mix_transform("augmix-m3-w3-b1", dict(bilinear)),
            v2.AugMix(),
            None,
        ),
        "RandomResizedCrop": (
            L.RandomResizedCrop(),
            timm.data.RandomResizedCropAndInterpolation((height, width)),
            v2.RandomResizedCrop((height, width)),
            None,
        ),
        "RandomRotation": (
            L.RandomRotation(0.1, "constant"),
            None,
            v2.RandomRotation(36, v2.InterpolationMode.BILINEAR),
            stock.RandomRotation(0.1, "constant"),
        ),
        "ColorJitter": (
            L.ColorJitter(0.4, 0.4, 0.4, 0.1),
            None,
            v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
            stock.RandomColorJitter((0, 255), 0.4, 0.4, 0.4, 0.1) if channels == 3 else None,
        ),
        "RandomErasing": (
            L.RandomErasing(),
            RandomErasing(device="cpu"),
            v2.RandomErasing(),
            stock.RandomErasing(fill_value=0),
        ),
    }


def contenders(images, ours, timm_transform, torchvision, stock_layer):
    batch = keras.ops.convert_to_tensor(images)
    # The peers get their images already decoded, and need not stack the results.
    pictures = [PIL.Image.fromarray(image.squeeze()) for image in images]
    tensors = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()
    found = {"keras_reg": lambda: wait(ours(batch))}
    if isinstance(timm_transform, RandomErasing):
        found["timm, tensors"] = lambda: timm_transform(tensors.clone())
    elif timm_transform is not None:
        found["timm, PIL"] = lambda: [timm_transform(picture) for picture in pictures]
    if torchvision is not None:
        found["torchvision, PIL"] = lambda: [torchvision(picture) for picture in pictures]
        found["torchvision, tensors"] = lambda: [torchvision(image) for image in tensors]
    if stock_layer is not None:
        stock_layer.build(images.shape)
        compiled, floats = traced(stock_layer), keras.ops.cast(batch, "float32")
        found["stock Keras"] = lambda: wait(stock_layer(floats))
        if BACKEND != "torch":
            found["stock Keras, compiled"] = lambda: wait(compiled(floats))
    return found


def main():
    for size in SIZES:
        for name, (ours, *peers, stock_layer) in cases(*size[1:]).items():
            # Stock Keras takes seconds on the larger sizes.
            times = race(
                contenders(photos(*size), ours, *peers, stock_layer if size == SIZES[0] else None),
                rounds=4,
            )
            report(f"{name}, {'×'.join(map(str, size))}", times)
