"""A leaderboard as LaTeX: tables to `\\input` into a paper, or a whole document."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from dgfreq.reporting.layouts import DRAWS, SEEDS
from dgfreq.reporting.tables import Leaderboard, Table, one_line, statistics_note

_LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "[": "{[}",
    "*": "{*}",
    "-": "-{}",
    '"': r"\texttt{\char34}",
    "±": r"\ensuremath{\pm}",
}
# A float cannot break across pages.
_MOST_ROWS = 40
_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage{booktabs,graphicx}
% The tables stay where they are, however many there are.
\makeatletter
\renewenvironment{table}[1][]
  {\par\bigskip\noindent\minipage{\linewidth}\def\@captype{table}}{\endminipage\par}
\makeatother
\begin{document}"""


def escape(text: str) -> str:
    # pdfLaTeX stops at letters that its fonts lack, so those are shown by their code.
    known = (_LATEX.get(c, c if ord(c) < 256 else f"{{[}}U+{ord(c):04X}]") for c in one_line(text))
    return re.sub(r"-\{\}(?!-)", "-", "".join(known))


def _in_caption(table: Table) -> dict[str, str]:
    """The counts that are the same in every row, and so need no column."""
    counts = {}
    for column in (name for name in (SEEDS, DRAWS) if name in table.columns):
        texts = {str(row.cells[column]) for row in table.rows if column in row.cells}
        if len(texts) == 1:
            counts[column] = texts.pop()
    return counts


def _cell(text: str, is_best: bool) -> str:
    # A hyphen before a number is too short to be read as its sign.
    text = re.sub(r"(^|[ ,]|\{\[\})-(?=\d)", r"\1$-$", escape(text))
    return rf"\textbf{{{text}}}" if is_best else text


def _floats(table: Table, key: str, notes: Sequence[str]) -> Iterator[str]:
    counts, best = _in_caption(table), table.best()
    columns = [column for column in table.columns if column not in counts]
    body = []
    for number, row in enumerate(table.rows):
        cells = (_cell(str(row.cells.get(c, "")), (number, c) in best) for c in columns)
        body.append(" & ".join([escape(row.label), *cells]) + r" \\")
    caption = escape(" ".join([f"{table.title}.", *(f"{k}: {v}." for k, v in counts.items())]))
    for start in range(0, len(body), _MOST_ROWS):
        lines = [f"% {one_line(text)}" for text in (table.setting, *table.definitions())]
        lines += [r"\begin{table}[htbp]", r"\centering"]
        if start:
            lines.append(rf"\caption{{{caption} Continued.}}")
        else:
            lines += [rf"\caption{{{caption}}}", rf"\label{{tab:{key}}}"]
        lines += [
            r"\smallskip\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'c' * len(columns)}}}",
            r"\toprule",
            " & ".join(map(escape, ["Algorithm", *columns])) + r" \\",
            r"\midrule",
            *body[start : start + _MOST_ROWS],
            r"\bottomrule",
            r"\end{tabular}}",
        ]
        if notes and start + _MOST_ROWS >= len(body):
            lines.append(rf"\par\smallskip{{\footnotesize {escape(' '.join(notes))}\par}}")
        yield "\n".join([*lines, r"\end{table}"])


def remarks(board: Leaderboard) -> list[str]:
    """The notes that are for the author, and that belong under no table."""
    return [note for note in board.notes if note not in statistics_note(board.tables)]


def _all_floats(board: Leaderboard) -> Iterator[str]:
    """Each table as a float with all of its notes, so that it can be pasted alone."""
    keys = Counter[str]()
    for table in board.tables:
        words = re.findall(r"[a-z0-9]+", f"{table.kind} {table.dataset} {table.selection}".lower())
        keys[key := "-".join(words)] += 1
        notes = [*table.all_notes(), *statistics_note([table])]
        yield from _floats(table, key if keys[key] == 1 else f"{key}-{keys[key]}", notes)


def tables(board: Leaderboard) -> str:
    comments = [r"Needs \usepackage{booktabs,graphicx}.", *remarks(board)]
    return "\n\n".join(["\n".join(f"% {one_line(text)}" for text in comments), *_all_floats(board)])


def document(board: Leaderboard) -> str:
    settings = dict.fromkeys(
        f"{table.dataset}: {text}"
        for table in board.tables
        for text in (table.setting, *table.definitions())
    )
    notes = (rf"\bigskip\noindent {escape(text)}" for text in (*settings, *remarks(board)))
    return "\n\n".join([_PREAMBLE, *_all_floats(board), *notes, r"\end{document}"])
