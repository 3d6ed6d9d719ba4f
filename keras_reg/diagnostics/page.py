"""Builds one self-contained HTML page. All text goes through `escape`."""

import io
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import Any

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff;
  max-width: 1120px; margin: 0 auto; padding: 1.5rem; overflow-wrap: break-word }
h1 { font-size: 1.5rem } h2 { font-size: 1.1rem; margin: 1.2rem 0 .2rem }
p, ul { margin: .3rem 0 } code { font-size: .9em; background: #0000000d; padding: 0 .25em }
.verdict { border-left: 5px solid #b45309; background: #fff7ea; padding: .1rem 1.2rem .8rem }
.balanced { border-color: #15803d; background: #effaf2 }
.plots { display: grid; gap: 0 2.5rem;
  grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)) }
.note { color: #566072; font-size: .9rem } svg { width: 100%; height: auto }
td:first-child { white-space: nowrap }
.table { overflow-x: auto } table { border-collapse: collapse; font-size: .95rem }
th, td { text-align: left; vertical-align: top; padding: .3rem 1.5rem .3rem 0;
  border-bottom: 1px solid #dde1e8 }
"""


def prose(text: str) -> str:
    """One of our own sentences, with code between backticks."""
    return re.sub("`(.+?)`", r"<code>\1</code>", escape(text))


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table of text."""

    def row(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "".join(row(cells, "td") for cells in rows)
    return f'<div class="table"><table>{row(head, "th")}{body}</table></div>'


def section(title: str, note: str, content: str) -> str:
    """A heading and a note, above some HTML."""
    return f'<section><h2>{escape(title)}</h2><p class="note">{escape(note)}</p>{content}</section>'


def picture(draw: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
    """A plot as inline SVG, in which labels are text."""
    import matplotlib
    from matplotlib.figure import Figure

    style: Any = {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context({**style, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser has its own fonts.
        figure, file = Figure(figsize=(5.6, 3.7), layout="constrained"), io.StringIO()
        draw(*args, ax=figure.subplots(), **kwargs)
        figure.savefig(
            file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return file.getvalue()[file.getvalue().index("<svg") :]


def document(title: str, parts: Iterable[str]) -> str:
    """The page. Its policy lets it load and run nothing."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>"
        f"<body><h1>{escape(title)}</h1>\n{chr(10).join(parts)}\n</body></html>\n"
    )
