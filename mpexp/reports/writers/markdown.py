"""This writer gives Markdown, to paste into a pull request."""

import html
import re
from collections.abc import Iterable, Sequence

from mpexp.reports import document
from mpexp.reports.document import Block, Column, Document, Piece, Row, Span, Table, Text, pieces
from mpexp.reports.wording import printable
from mpexp.reports.writers.text import unstyled

# An underscore inside a word is plain text already, and policy names are full of them.
SPECIAL = re.compile(r"[\\`*\[\]<>|&~$@#!]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")
LIST_MARK = re.compile(r"^(\d+(?=[.)]\s)|(?=[-+]))")


def markdown(content: Document) -> str:
    verdict = content.verdict
    parts = [f"## {verdict.status.upper()}: {_text(verdict.subject)}", _text(verdict.advice), _text(verdict.facts)]
    parts += [_blocks(section.blocks) for section in content.sections]
    return _joined([_blocks(content.opening), *parts]) + "\n"


def _joined(parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, parts))


def _piece(piece: Piece) -> str:
    if isinstance(piece, Span) and piece.style == "operation":
        return unstyled(piece)
    escaped = SPECIAL.sub(lambda match: f"\\{match[0]}", " ".join(printable(unstyled(piece)).splitlines()))
    return f"**{escaped}**" if isinstance(piece, Span) and piece.style == "strong" else escaped


def _text(text: Text) -> str:
    return "".join(map(_piece, pieces(text)))


def _blocks(blocks: Iterable[Block]) -> str:
    return _joined(map(_block, blocks))


def _block(block: Block) -> str:
    match block:
        case document.Heading():
            return f"{'#' * (block.level + 1)} {_text(block.text)}"
        case document.Paragraph():
            return LIST_MARK.sub(r"\1\\", _text(block.text).lstrip())
        case document.Code():
            return _fenced(block.lines)
        case document.Items():
            return "\n".join(f"- {_text(item)}" for item in block.items)
        case document.Table():
            return _table(block)
        case document.Card():
            return _joined([_text(block.title), _blocks(block.blocks)])
        case document.Fold(is_open=True):
            return _joined([_piece(Span(block.summary, "strong")), _blocks(block.blocks)])
        case document.Fold() | document.More():
            return _details(block.summary, _blocks(block.blocks))
        case document.Panels():
            return _joined(map(_blocks, block.panels))
        case document.Figure() | document.Drawing():
            return ""


def _fenced(lines: Iterable[str]) -> str:
    body = printable("\n".join(lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}\n{body}\n{fence}"


def _details(summary: str, body: str) -> str:
    return f"<details><summary>{html.escape(printable(summary))}</summary>\n\n{body}\n\n</details>"


def _table(table: Table) -> str:
    folds = [_details(folded.summary, _grid(table.columns, folded.rows)) for folded in table.folded]
    return _joined([_grid(table.columns, table.rows), *folds])


def _grid(columns: Sequence[Column], rows: Sequence[Row]) -> str:
    if not rows:
        return ""
    header = [column.title for column in columns]
    body = [list(row.cells) for row in rows]
    if any(row.note for row in rows):
        header.append("detail")
        body = [[*row.cells, row.note] for row in rows]
    lines: list[Sequence[Piece]] = [header, ["---" for _ in header], *body]
    return "\n".join(f"| {' | '.join(map(_piece, cells))} |" for cells in lines)
