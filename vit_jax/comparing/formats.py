"""Writes a comparison as Markdown, LaTeX or CSV. In each, a user's text stays text."""

import io
import re
from collections.abc import Sequence

from vit_jax.comparing.paired import Difference
from vit_jax.comparing.table import Row
from vit_jax.io.spreadsheets import write_rows
from vit_jax.names import as_markdown, one_line, without_secrets

_LATEX = {
    **{x: f"\\{x}" for x in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
    **{"±": r"$\pm$", "†": r"$\dagger$", "‡": r"$\ddagger$"},
}
_FOOTNOTES = {
    "†": "With one seed each, this interval leaves out the variation between trainings.",
    "‡": "This interval leaves out the choice of images; train with the key intervals for that.",
}


def markdown(score: str, rows: Sequence[Row]) -> str:
    """Returns a table that also lines up in a terminal."""
    table, notes = _cells(score, rows)
    table = [[*map(as_markdown, line)] for line in table]
    widths = [max(len(line[n]) for line in table) for n in range(len(table[0]))]
    table.insert(1, ["-" * width for width in widths])
    lines = [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in table]
    return "\n\n".join(["\n".join(lines), *notes])


def latex(score: str, rows: Sequence[Row]) -> str:
    """Returns a `tabular`, which needs the package booktabs."""
    table, notes = _cells(score, rows)
    heading, *body = (" & ".join(map(_as_latex, line)) + r" \\" for line in table)
    columns = len(table[0])
    notes = [rf"\multicolumn{{{columns}}}{{l}}{{\footnotesize {_as_latex(x)}}} \\" for x in notes]
    start = [rf"\begin{{tabular}}{{{'l' * columns}}}", r"\toprule", heading, r"\midrule"]
    return "\n".join([*start, *body, r"\bottomrule", *notes, r"\end{tabular}"])


def csv(score: str, rows: Sequence[Row]) -> str:
    """Returns every score, unrounded. The columns of the difference are those of the main one."""
    names = [*dict.fromkeys(name for row in rows for name in row.scores)]
    heading = [*_labels(rows[0]), "seeds", *(x for name in names for x in (name, f"{name}_std"))]
    heading += [*(f"{score}_difference{x}" for x in ("", "_low", "_high")), *rows[0].costs, "notes"]
    lines: list[Sequence[object]] = [heading]
    for row in rows:
        value, margin, *_ = row.difference or (None, None)
        ends = (None, None) if value is None or margin is None else (value - margin, value + margin)
        scores = [x for name in names for x in row.scores.get(name, (None, None))]
        notes = "; ".join([*row.notes, *(_FOOTNOTES[x] for x in _mark(row.difference))])
        labels = [x if type(x) in (int, float) else _text(x) for x in _labels(row).values()]
        lines.append([*labels, row.seeds, *scores, value, *ends, *row.costs.values(), notes])
    stream = io.StringIO()
    write_rows(stream, lines)
    return stream.getvalue().rstrip("\r\n")


FORMATS = {"markdown": markdown, "csv": csv, "latex": latex}


def title_of(row: Row) -> str:
    """Returns a row's setting as one line of text."""
    return "; ".join(f"{key}={_text(value)}" for key, value in _labels(row).items())


def _labels(row: Row) -> dict[str, object]:
    return dict(row.keys) or {"run": row.name}


def _text(value: object) -> str:
    return one_line(without_secrets(str(value)))


def _cells(score: str, rows: Sequence[Row]) -> tuple[list[list[str]], list[str]]:
    """Returns the heading and the rows as plain text, and any footnotes."""
    heading = [*_labels(rows[0]), "Seeds", score, "Difference, with its 95% interval"]
    table = [[*heading, "Parameters", "Multiply-accumulates", "Images/s"]]
    for row in rows:
        mean, deviation = row.scores.get(score, (None, None))
        summary = " ± ".join(f"{x:.4f}" for x in (mean, deviation) if x is not None)
        summary = " ".join(filter(None, [summary, *(f"({note})" for note in row.notes)]))
        labels, costs = map(_text, _labels(row).values()), map(_count, row.costs.values())
        table.append([*labels, str(row.seeds), summary, _difference(row.difference), *costs])
    marks = sorted({_mark(row.difference) for row in rows} - {""})
    return table, [f"{mark} {_FOOTNOTES[mark]}" for mark in marks]


def _difference(difference: Difference | None) -> str:
    if difference is None or difference.margin is None:
        return f"{difference.value:+.4f}" if difference else ""
    value, margin = difference.value, difference.margin
    return f"{value:+.4f} ({value - margin:+.4f} to {value + margin:+.4f}){_mark(difference)}"


def _mark(difference: Difference | None) -> str:
    """Returns the sign of the footnote on what an interval leaves out, if it leaves anything."""
    if difference is None or difference.margin is None:
        return ""
    return "†" if not difference.covers_seeds else "" if difference.covers_images else "‡"


def _count(value: float | None) -> str:
    if value is None:
        return ""
    size, unit = next((x for x in ((1e9, " G"), (1e6, " M")) if value >= x[0]), (1, ""))
    return f"{value:,.0f}" if 1000 <= value < 1e6 else f"{value / size:.3g}{unit}"


def _as_latex(text: str) -> str:
    return re.sub(".", lambda found: _LATEX.get(found[0], found[0]), text)
