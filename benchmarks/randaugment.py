"""RandAugment with two operations at 9 of 30, called on a batch of `uint8` images."""

import keras
import PIL.Image
import torch
from timm.data import rand_augment_transform
from torchvision.transforms import v2

import keras_reg as kr
from benchmarks.timing import BACKEND, photos, race, report, traced, wait

#: (batch, height, width, channels), and whether stock Keras, which takes seconds, runs too.
SIZES = [
    ((256, 32, 32, 3), True),
    ((64, 224, 224, 3), True),
    ((64, 28, 28, 1), False),
    ((100, 97, 131, 3), False),
    ((2, 384, 384, 3), False),
]


def contenders(images, with_stock):
    batch = keras.ops.convert_to_tensor(images)
    # The peers get their images already decoded, and need not stack the results.
    pictures = [PIL.Image.fromarray(image.squeeze()) for image in images]
    tensors = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()
    ours, torchvision = kr.layers.RandAugment(), v2.RandAugment()
    # timm's magnitudes run to 10. By default it skips each operation half the time.
    timm = rand_augment_transform("rand-m3-n2", {"img_mean": (0,) * images.shape[-1]})
    found = {
        "keras_reg": lambda: wait(ours(batch)),
        "timm, PIL": lambda: [timm(picture) for picture in pictures],
        "torchvision, PIL": lambda: [torchvision(picture) for picture in pictures],
        "torchvision, tensors": lambda: [torchvision(image) for image in tensors],
    }
    if with_stock:
        stock = keras.layers.RandAugment(num_ops=2, factor=0.3)
        stock.build(images.shape)
        compiled = traced(stock)
        found["stock Keras"] = lambda: wait(stock(batch))
        if BACKEND != "torch":
            found["stock Keras, compiled"] = lambda: wait(compiled(batch))
    return found


def main():
    for size, with_stock in SIZES:
        report(
            f"RandAugment, {'×'.join(map(str, size))}", race(contenders(photos(*size), with_stock))
        )
