"""A recipe's strengths on the small ResNet, trained with PyTorch, timm and torchvision alone."""

import math

import numpy as np
import PIL.Image
import torch
from timm.data import Mixup
from timm.layers import DropPath
from timm.optim import param_groups_weight_decay
from torch import nn
from torchvision.transforms import v2

from examples.resnet import BLOCKS


def _unit(inputs, outputs, size, stride=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs, eps=1e-3))


class _Block(nn.Module):
    def __init__(self, inputs, outputs, stride, rate):
        super().__init__()
        self.branch = nn.Sequential(
            _unit(inputs, outputs, 3, stride), nn.ReLU(), _unit(outputs, outputs, 3), DropPath(rate)
        )
        self.shortcut = _unit(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return torch.relu(self.shortcut(x) + self.branch(x))


def _network(depth):
    widths = [16, *(channels for channels, _ in BLOCKS)]
    blocks = [
        _Block(widths[i], channels, stride, depth * (i + 1) / len(BLOCKS))
        for i, (channels, stride) in enumerate(BLOCKS)
    ]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)]
    network = nn.Sequential(_unit(1, 16, 3), nn.ReLU(), *blocks, *head)
    for weight in network.parameters():
        if weight.ndim > 1:
            nn.init.xavier_uniform_(weight)  # As Keras does. What decay does depends on the scale.
    return network.to(memory_format=torch.channels_last)


def _rate(step, warmup_target, warmup_steps, decay_steps, **_):
    """That of Keras's `CosineDecay` with these arguments."""
    if step < warmup_steps:
        return warmup_target * step / warmup_steps
    return warmup_target * (1 + math.cos(math.pi * (step - warmup_steps) / decay_steps)) / 2


def train(recipe, data, task, schedule, seed):
    """Returns the function from images to logits."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    steps = [
        recipe.crop and v2.RandomCrop(28, recipe.crop),
        recipe.flip and v2.RandomHorizontalFlip(),
        recipe.rand_augment and v2.RandAugment(recipe.num_ops, round(30 * recipe.rand_augment)),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        recipe.erasing and v2.RandomErasing(recipe.erasing, value="random"),
    ]
    augment = v2.Compose([step for step in steps if step])
    mixes = recipe.mixup or recipe.cutmix
    mix = Mixup(
        recipe.mixup, recipe.cutmix, prob=recipe.mix_prob, label_smoothing=0, num_classes=10
    )
    network = _network(recipe.stochastic_depth)
    optimizer = torch.optim.AdamW(param_groups_weight_decay(network, recipe.weight_decay), 1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _rate(step, **schedule))
    loss = nn.CrossEntropyLoss(label_smoothing=recipe.label_smoothing)
    images = [PIL.Image.fromarray(image[..., 0]) for image in data.train[0]]
    labels = torch.tensor(data.train[1], dtype=torch.int64)
    for _ in range(task.epochs):
        for batch in torch.randperm(len(images)).split(task.batch_size):
            x, y = torch.stack([augment(images[i]) for i in batch]), labels[batch]
            x, y = mix(x, y) if mixes else (x, y)
            optimizer.zero_grad()
            loss(network(x), y).backward()
            optimizer.step()
            scheduler.step()
    network.eval()

    @torch.no_grad()
    def predict(x):
        x = torch.tensor(x).permute(0, 3, 1, 2) / 255
        return torch.cat([network(batch) for batch in x.split(250)]).numpy()

    return predict
