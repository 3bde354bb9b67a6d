"""This writer gives plain text, with the verdict in its first line."""

from collections.abc import Iterable

from mpexp.reports import document
from mpexp.reports.document import Badge, Block, Document, Link, Piece, Span, Table, Text, pieces
from mpexp.reports.wording import printable


def plain_text(content: Document) -> str:
    verdict = content.verdict
    lines = [*_lines(content.opening), f"{verdict.status.upper()}  {verdict.line}"]
    if verdict.is_urgent:
        lines.append(verdict.advice)
    for section in content.sections:
        lines += _lines(section.blocks)
    return printable("\n".join(lines))


def unstyled(piece: Piece) -> str:
    match piece:
        case Badge():
            return piece.text.upper()
        case Span(style="operation"):
            return f"`{piece.text}`"
        case Span() | Link():
            return piece.text
    return piece


def _text(text: Text) -> str:
    return "".join(map(unstyled, pieces(text)))


def _lines(blocks: Iterable[Block]) -> list[str]:
    return [line for block in blocks for line in _block(block)]


def _block(block: Block) -> list[str]:
    match block:
        case document.Heading() | document.Paragraph():
            return [_text(block.text)]
        case document.Code():
            return list(block.lines)
        case document.Items():
            return list(block.items)
        case document.Table():
            return _table(block)
        case document.Card():
            return _titled(block.title, block.blocks)
        case document.Fold():
            return _titled(block.summary, block.blocks) if block.is_open else []
        case document.More():
            return _lines(block.blocks)
        case document.Panels():
            return [line for panel in block.panels for line in _lines(panel)]
        case document.Figure() | document.Drawing():
            return []


def _titled(title: Text, blocks: Iterable[Block]) -> list[str]:
    return [_text(title), *(f"  {line}" for line in _lines(blocks))]


def _table(table: Table) -> list[str]:
    if not table.rows:
        return []
    grid = [[column.title for column in table.columns]]
    grid += [list(map(unstyled, row.cells)) for row in table.rows]
    widths = [max(map(len, cells)) for cells in zip(*grid, strict=True)]
    alignments = [str.rjust if column.kind == "number" else str.ljust for column in table.columns]
    lines = [""]
    for cells in grid:
        padded = [align(cell, width) for align, cell, width in zip(alignments, cells, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return lines
