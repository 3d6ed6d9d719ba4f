"""What all plots share. matplotlib is imported only when one is drawn."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from keras_reg import checks

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes(ax: "Axes | None") -> "Axes":
    """The given axes, or those of a new figure."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def legend(ax: "Axes", outside: bool = False) -> None:
    """Adds a legend in which `$` is a character."""
    place: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5)} if outside else {}
    for text in ax.legend(fontsize="small", frameon=False, **place).get_texts():
        text.set_parse_math(False)


def class_name(names: Sequence[str] | None, id_: int) -> str:
    """The name of a class, or its id."""
    if names is not None and not 0 <= id_ < len(names):
        raise checks.invalid("class_names", f"long enough to name class {id_}", names)
    return str(id_ if names is None else names[id_])
