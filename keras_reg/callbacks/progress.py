"""What early stopping has seen, what it concludes from that, and how it ended."""

import dataclasses
import json
import math
from pathlib import Path
from typing import NamedTuple

from keras_reg import files

_FORMAT = 1


class Evaluation(NamedTuple):
    """One result, and when it was taken."""

    epoch: int
    step: int
    #: The optimizer's count, which tells a resumed run whether its backup is older.
    iterations: int
    value: float
    gap: float | None = None


@dataclasses.dataclass
class Progress:
    """All that a run needs to go on in another process, but for the weights."""

    #: Ties the files of one run together.
    run: str
    monitor: str
    first_epoch: int
    #: That of `fit`, or `None` if it read a dataset.
    batch_size: int | None
    learning_rates: list[float]
    #: Makes lower better; known from the first evaluation on.
    sign: int = 0
    #: The steps so far at the end of each epoch.
    ends: list[int] = dataclasses.field(default_factory=list)
    evaluations: list[Evaluation] = dataclasses.field(default_factory=list)
    best: Evaluation | None = None

    def rewind(self, epoch: int, iterations: int) -> None:
        """Forgets the evaluations that a run will repeat if it resumes here. The best stays."""
        del self.ends[max(epoch - self.first_epoch, 0) :]
        self.evaluations = [
            e for e in self.evaluations if e.epoch < epoch or 0 < e.iterations <= iterations
        ]

    def write(self, path: Path) -> None:
        """Saves it atomically."""
        with files.replacing(path) as partial:
            partial.write_text(json.dumps({"format": _FORMAT, **vars(self)}))

    @classmethod
    def read(cls, path: Path) -> "Progress":
        """Undoes `write`."""
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] != _FORMAT:
                raise ValueError(f"format {fields['format']!r}")
            del fields["format"]
            fields["evaluations"] = [Evaluation(*e) for e in fields["evaluations"]]
            return cls(**{**fields, "best": fields["best"] and Evaluation(*fields["best"])})
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(
                f"{path} must hold the progress of `kr.callbacks.EarlyStopping`, but it is damaged "
                f"or of another kind ({error}). Delete it to count afresh."
            ) from error


@dataclasses.dataclass
class Rule:
    """Decides when to stop, from one evaluation after another."""

    patience: int
    min_delta: float
    baseline: float | None
    max_gap: float | None
    start_from_epoch: int
    wait: int = 0
    to_beat: float = math.inf

    def __call__(self, evaluation: Evaluation, sign: int) -> str | None:
        """The reason to stop, if there is one."""
        if not math.isfinite(evaluation.value):
            return "not_finite"
        if evaluation.epoch < self.start_from_epoch:
            return None
        score = sign * evaluation.value
        self.wait += 1
        if score < self.to_beat - self.min_delta:
            self.to_beat = score
            if self.baseline is None or score < sign * self.baseline - self.min_delta:
                self.wait = 0
        elif self.wait >= self.patience:
            return "patience"
        too_wide = self.max_gap is not None and (evaluation.gap or 0.0) > self.max_gap
        return "gap" if too_wide else None


class Outcome(NamedTuple):
    """Why a run ended and what was restored. `str` gives the one line that says so."""

    #: `"patience"`, `"gap"`, `"not_finite"`, `"interrupt"`, or `"ended"` if it did not stop it.
    reason: str
    #: The epoch of the restored weights, counted from 0, or `None`.
    restored_epoch: int | None
    #: The batches that they were trained on, or `None`.
    restored_step: int | None
    line: str

    def __str__(self) -> str:
        return self.line
