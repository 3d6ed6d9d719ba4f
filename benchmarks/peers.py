"""The image transforms of other libraries. Free of Keras, since worker processes import it."""

import concurrent.futures
import functools
import multiprocessing
import os

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # It would ask the network on import.

import albumentations as A
import cv2
import kornia.augmentation as K
import numpy as np
import PIL.Image
import timm.data
import torch
from sklearn.datasets import load_sample_images
from timm.data.auto_augment import augment_and_mix_transform
from timm.data.random_erasing import RandomErasing
from torchvision.transforms import AutoAugmentPolicy, v2

CORES = len(os.sched_getaffinity(0))
_samples = functools.cache(lambda: load_sample_images().images)


def photos(batch, height, width, channels=3):
    """Random crops of the two photographs that scikit-learn bundles, as `uint8`."""
    corners = np.random.default_rng(0).integers(0, (427 - height, 640 - width), (batch, 2))
    crops = [_samples()[i % 2][y : y + height, x : x + width] for i, (y, x) in enumerate(corners)]
    return np.stack(crops)[..., :channels].copy()


def transforms(feature, height, width, channels):
    """Library -> its transform for the same job."""
    size, colour = (height, width), channels == 3

    def options(resampling):
        interpolation = getattr(PIL.Image.Resampling, resampling)
        fill, shift = (0,) * channels, int(0.45 * width)
        return {"img_mean": fill, "translate_const": shift, "interpolation": interpolation}

    def auto(name, **more):
        policy = v2.AutoAugment(AutoAugmentPolicy(name))
        return {"torchvision": policy, "kornia": colour and K.auto.AutoAugment(name), **more}

    table = {
        # timm's magnitudes run to 10. By default it skips each operation half the time.
        "RandAugment": lambda: {
            "timm": timm.data.rand_augment_transform("rand-m3-n2", options("NEAREST")),
            "timm at prob 1": timm.data.rand_augment_transform("rand-m3-n2-p1", options("NEAREST")),
            "torchvision": v2.RandAugment(),
            "kornia": colour and K.auto.RandAugment(2, 9),
        },
        "rand-m9-mstd0.5-inc1": lambda: {
            "timm": timm.data.rand_augment_transform(feature, options("BILINEAR"))
        },
        "TrivialAugment": lambda: {
            "torchvision": v2.TrivialAugmentWide(),
            "kornia": colour and K.auto.TrivialAugment(),
        },
        "AutoAugment-imagenet": lambda: auto(
            "imagenet", timm=timm.data.auto_augment_transform("original", options("NEAREST"))
        ),
        "AutoAugment-cifar10": lambda: auto("cifar10"),
        "AutoAugment-svhn": lambda: auto("svhn"),
        "AugMix": lambda: {
            "timm": augment_and_mix_transform("augmix-m3-w3-b1", options("BILINEAR")),
            "torchvision": v2.AugMix(),
        },
        "RandomCrop": lambda: {
            "torchvision": v2.RandomCrop(size, 4),
            "Albumentations": A.Compose([A.Pad(4), A.RandomCrop(*size)]),
            "kornia": K.RandomCrop(size, 4),
        },
        "RandomFlip": lambda: {
            "torchvision": v2.RandomHorizontalFlip(),
            "Albumentations": A.HorizontalFlip(),
            "kornia": K.RandomHorizontalFlip(),
        },
        "RandomResizedCrop": lambda: {
            "timm": timm.data.RandomResizedCropAndInterpolation(size),
            "torchvision": v2.RandomResizedCrop(size),
            "Albumentations": A.RandomResizedCrop(size),
            "kornia": K.RandomResizedCrop(size),
        },
        "RandomRotation": lambda: {
            "torchvision": v2.RandomRotation(36, v2.InterpolationMode.BILINEAR),
            "Albumentations": A.Rotate(36, p=1),
            "kornia": K.RandomRotation(36, p=1),
        },
        "ColorJitter": lambda: {
            "torchvision": v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
            "Albumentations": A.ColorJitter(0.4, 0.4, 0.4, 0.1, p=1),
            "kornia": colour and K.ColorJitter(0.4, 0.4, 0.4, 0.1),
        },
        "RandomErasing": lambda: {
            "timm": RandomErasing(device="cpu"),
            "torchvision": v2.RandomErasing(),
            "Albumentations": A.Erasing(),
            "kornia": K.RandomErasing(),
        },
        "RandomApply": lambda: {"torchvision": v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4)])},
        "RandomChoice": lambda: {
            "torchvision": v2.RandomChoice([v2.ColorJitter(0.4, 0.4, 0.4), v2.RandomErasing()])
        },
    }
    return {name: found for name, found in table[feature]().items() if found}


def one_process(feature, images):
    """The contenders. They get their images already decoded, and need not stack the results."""
    found, device = {}, "cuda" if torch.cuda.is_available() else "cpu"
    pictures = [PIL.Image.fromarray(image.squeeze()) for image in images]
    tensors = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()

    def each(transform, items):
        return lambda: [transform(item) for item in items]

    def on_device(function):
        return function if device == "cpu" else lambda: (function(), torch.cuda.synchronize())

    for name, transform in transforms(feature, *images.shape[1:]).items():
        if name == "kornia":
            found[name] = on_device(functools.partial(transform, tensors.to(device) / 255))
        elif name == "Albumentations":
            found[name] = each(lambda image, t=transform: t(image=image), images)
        elif isinstance(transform, RandomErasing):
            found["timm, tensors"] = lambda t=transform: t(tensors.clone())
        elif name != "torchvision" or feature not in ("RandomErasing", "RandomChoice"):
            found[f"{name}, PIL"] = each(transform, pictures)
        if name == "torchvision":
            found["torchvision, tensors"] = on_device(each(transform, tensors.to(device)))
    return found


def _single_threaded():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    cv2.setNumThreads(0)


@functools.cache
def _workers():
    spawn = multiprocessing.get_context("spawn")
    return [
        concurrent.futures.ProcessPoolExecutor(1, spawn, _single_threaded) for _ in range(CORES)
    ]


@functools.lru_cache(1)
def _share(feature, size, part):
    return one_process(feature, photos(*size)[part::CORES])


def _run_share(feature, size, part, name):
    _share(feature, size, part)[name]()


def spread(feature, size, name):
    """A contender with a process on each core. Each holds its images, and sends none back."""

    def run():
        workers = enumerate(_workers()[: size[0]])
        for job in [w.submit(_run_share, feature, size, part, name) for part, w in workers]:
            job.result()

    return run
