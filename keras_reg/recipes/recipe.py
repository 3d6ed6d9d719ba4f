"""`Recipe`, an immutable set of strengths."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import keras

from keras_reg import checks
from keras_reg.recipes import applying, inputs
from keras_reg.recipes.presets import PRESETS

FORMAT_VERSION = 1
#: The interval of each strength. All are off at 0.
STRENGTHS = {
    "weight_decay": "[0, inf)",
    "label_smoothing": "[0, 1)",
    "mixup": "[0, inf)",
    "cutmix": "[0, inf)",
    "stochastic_depth": "[0, 1)",
    "dropout": "[0, 1)",
    "noise": "[0, inf)",
    "crop": "[0, inf)",
    "resized_crop": "[0, 1)",
    "rand_augment": "[0, 1]",
    "trivial_augment": "[0, 1]",
    "erasing": "[0, 1]",
}
# A rate near 1 leaves nothing to learn from, so scaling stops short of it.
_CEILINGS = {"[0, inf)": math.inf, "[0, 1]": 1.0, "[0, 1)": 0.9}


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Recipe:
    """The strength of each method, by keyword. One that is left out is off.

    >>> recipe = Recipe(weight_decay=0.05, mixup=0.2)
    >>> recipe.scaled(2).replace(dropout=0.1)
    Recipe(weight_decay=0.1, mixup=0.4, dropout=0.1)

    Attributes:
        weight_decay: λ, as in PyTorch's `AdamW` and `SGD`. Biases and normalization are spared.
        label_smoothing: Share of each target that is spread over the classes.
        mixup: Mixup's α.
        cutmix: CutMix's α. With both, each mixed sample gets one of the two.
        stochastic_depth: Drop rate of the last residual block.
        dropout: Rate ahead of the model's last layer.
        noise: Gaussian noise on the inputs, in each feature's standard deviation.
        crop: Pixels of padding for a random crop.
        resized_crop: Largest share of the area that a resized crop cuts away.
        rand_augment: RandAugment's magnitude, from 0 to 1.
        trivial_augment: TrivialAugment's largest magnitude, from 0 to 1.
        erasing: Chance that an image gets a box of noise.
        flip: Whether half of the images are mirrored left to right.
        mix_prob: Chance that a sample is mixed.
        num_ops: RandAugment's operations for each image.
        operations: `"torchvision"`, or `"timm"` for the rules of its `rand-mstd0.5-inc1`.
        optimizer: `"adamw"`, or `"sgd"` with momentum 0.9.
    """

    weight_decay: float = 0.0
    label_smoothing: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0
    stochastic_depth: float = 0.0
    dropout: float = 0.0
    noise: float = 0.0
    crop: int = 0
    resized_crop: float = 0.0
    rand_augment: float = 0.0
    trivial_augment: float = 0.0
    erasing: float = 0.0
    flip: bool = False
    mix_prob: float = 1.0
    num_ops: int = 2
    operations: str = "torchvision"
    optimizer: str = "adamw"

    def __init__(self, /, **strengths: Any) -> None:
        for name, value in strengths.items():
            object.__setattr__(self, name, _checked(name, value))

    @classmethod
    def preset(cls, name: str) -> "Recipe":
        """A recipe by name.

        Args:
            name: `"small-images"`, `"digits"`, `"fine-tune"`, `"tabular"`, `"time-series"`,
                `"deit"` or `"torchvision-resnet"`.
        """
        spelled = name.lower().replace("_", "-") if isinstance(name, str) else name
        return cls(**PRESETS[checks.known("preset", spelled, PRESETS)])

    def replace(self, /, **strengths: Any) -> "Recipe":
        """A recipe with these strengths changed."""
        return type(self)(**{**vars(self), **strengths})

    def scaled(self, factor: float) -> "Recipe":
        """A recipe with every strength times `factor`. At 0, nothing is left in force.

        `crop` is rounded up and `flip` stays. Chances and magnitudes stop at 1, and rates at 0.9.
        """
        factor = checks.number("factor", factor, "[0, inf)")
        scaled: dict[str, Any] = {"flip": self.flip and factor > 0}
        for name, interval in STRENGTHS.items():
            value = getattr(self, name)
            if factor != 1:
                # Twelve digits, so that 3 × 0.1 prints and compares as 0.3.
                scaled[name] = min(float(f"{value * factor:.12g}"), max(value, _CEILINGS[interval]))
        return self.replace(**{**scaled, "crop": math.ceil(scaled.get("crop", self.crop))})

    def apply(
        self,
        model: keras.Model,
        learning_rate: Any = None,
        metrics: Any = None,
        *,
        loss: Any = None,
        from_logits: bool | None = None,
        value_range: Any = None,
        mask_fill_value: float | None = None,
        dense_targets: bool | None = None,
        input_key: Any = None,
        augment: Any = None,
        penalties: Any = None,
        seed: int | None = None,
        **compile_arguments: Any,
    ) -> keras.Model:
        """Returns `model` regularized and compiled, with each of these methods in force.

        A method that cannot act on the model is an error. A compiled model's own learning rate,
        loss and metrics serve where none are given.

        Args:
            model: Any model that `regularize` takes. Its weights are shared.
            learning_rate: A number or a schedule. By default 0.001 for AdamW and 0.01 for SGD.
            metrics: As in `compile`.
            loss: As in `compile`. By default the crossentropy that fits the last layer.
                Crossentropies get the smoothing.
            from_logits: Whether the model gives logits. It is needed only where the model does
                not show it, and is an error where the model shows otherwise.
            value_range: `(black, white)` of images that are not `uint8`.
            mask_fill_value: For segmentation masks, the value outside a moved image.
            dense_targets: Whether targets lie on the input, where their shape leaves that open.
            input_key: The key or position of the input to augment, or a list of them. By default
                the only image gets the image layers, and all real numbers get the noise.
            augment: Further layers, which run ahead of the recipe's.
            penalties: As in `regularize`.
            seed: As in `regularize`.
            **compile_arguments: Others of `compile`, such as `jit_compile`.
        """
        if "optimizer" in compile_arguments:
            expected = 'left to the recipe, as in `recipe.replace(optimizer="sgd")`'
            raise checks.invalid("optimizer", expected, compile_arguments["optimizer"])
        data = inputs.Data(value_range, mask_fill_value, dense_targets, input_key)
        regularized = applying.regularized(
            self, model, data, augment, penalties=penalties, seed=seed
        )
        compile_arguments.update(learning_rate=learning_rate, loss=loss, metrics=metrics)
        applying.compile_(self, regularized, from_logits, **compile_arguments)
        return regularized

    def to_json(self) -> str:
        """Every field, and the format version, as text."""
        return json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Recipe":
        """The recipe that `to_json` wrote. A field that is left out has its default."""
        try:
            if isinstance(text, str):
                text = text.encode()  # As bytes, it may start with a byte order mark.
            fields = json.loads(text, object_pairs_hook=_without_repeats)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(
                f"`text` must be the JSON of a recipe, such as a file's content: {error}. "
                f"Received: text={text!r:.80}."
            ) from None
        if not isinstance(fields, dict) or "format_version" not in fields:
            raise ValueError(
                f'`text` must be a JSON object with a "format_version". Received: {fields!r:.80}.'
            )
        version = checks.integer("format_version", fields.pop("format_version"), 1)
        if version > FORMAT_VERSION:
            expected = f"at most {FORMAT_VERSION}; this recipe needs a newer keras_reg"
            raise checks.invalid("format_version", expected, version)
        return cls(**fields)

    def __repr__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        changed = (f"{field.name}={value!r}" for field, value in values if value != field.default)
        return f"Recipe({', '.join(changed)})"


def _checked(name: str, value: Any) -> Any:
    match checks.known("field of a recipe", name, [f.name for f in dataclasses.fields(Recipe)]):
        case "crop":
            return checks.integer(name, value, 0)
        case "num_ops":
            return checks.integer(name, value, 1)
        case "flip":
            return checks.boolean(name, value)
        case "mix_prob":
            return checks.number(name, value, "(0, 1]")
        case "operations":
            return checks.choice(name, value, ("torchvision", "timm"))
        case "optimizer":
            return checks.choice(name, value, ("adamw", "sgd"))
        case _:
            return checks.number(name, value, STRENGTHS[name])


def _without_repeats(pairs: list[tuple[str, Any]]) -> Mapping[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{name!r} is given twice")
        fields[name] = value
    return fields
