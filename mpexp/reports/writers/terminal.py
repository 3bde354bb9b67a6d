"""This writer prints to the terminal, with the verdict first."""

from collections.abc import Iterable

import rich.table
import rich.text
from rich.console import Console
from rich.padding import Padding

from mpexp.reports import document
from mpexp.reports.document import Badge, Block, Document, Piece, Table, Text, Verdict, badge, pieces
from mpexp.reports.messages import literal, open_console
from mpexp.reports.writers.text import unstyled

COLOURS = {"pass": "green", "warn": "yellow", "inconclusive": "yellow", "skip": "dim", "fail": "red", "error": "red"}
STATUS_WIDTH = 7
INDENT = 2


def print_document(content: Document, verbose: bool = False) -> None:
    """Unless it is `verbose`, it leaves out the details, and gives only the summary of what a page folds."""
    printer, verdict = _Printer(open_console(), verbose), content.verdict
    printer.blocks(content.opening, 0)
    printer.gap()
    printer.whole(_styled((badge(verdict.status), f"  {verdict.line}"), "bold"))
    if verdict.is_urgent:
        printer.whole(literal(verdict.advice))
    printer.gap()
    for section in content.sections:
        if verbose or not section.is_detail:
            printer.blocks(section.blocks, 0)
            printer.gap()


def print_verdict(verdict: Verdict) -> None:
    """The verdict takes one line, which lines up with those of the other jobs of a sweep."""
    padding = " " * (STATUS_WIDTH - len(verdict.status))
    line = _styled((badge(verdict.status), padding, verdict.subject))
    if verdict.facts:
        line.append(literal(f": {verdict.facts}", "dim"))
    open_console().print(line, soft_wrap=True)


def _piece(piece: Piece, style: str = "") -> rich.text.Text:
    return literal(unstyled(piece), f"bold {COLOURS[piece.status]}" if isinstance(piece, Badge) else style)


def _styled(text: Text, style: str = "") -> rich.text.Text:
    return rich.text.Text.assemble(*(_piece(piece, style) for piece in pieces(text)))


class _Printer:
    def __init__(self, console: Console, verbose: bool) -> None:
        self._console, self._verbose = console, verbose
        self._is_after_gap = True

    def blocks(self, blocks: Iterable[Block], indent: int) -> None:
        for block in blocks:
            self._block(block, indent)

    def gap(self) -> None:
        """A gap is one empty line, however often it is asked for."""
        if not self._is_after_gap:
            self._console.print()
        self._is_after_gap = True

    def whole(self, line: rich.text.Text, indent: int = 0) -> None:
        """The line is not wrapped, so that it can be copied."""
        self._console.print(rich.text.Text.assemble(" " * indent, line), soft_wrap=True)
        self._is_after_gap = False

    def _block(self, block: Block, indent: int) -> None:
        match block:
            case document.Heading():
                self.gap()
                self.whole(literal(block.text, "bold"), indent)
            case document.Paragraph():
                show = self._wrapped if block.wraps else self.whole
                show(_styled(block.text, "dim" if block.quiet else ""), indent)
            case document.Code():
                for line in block.lines:
                    self.whole(literal(line), indent)
            case document.Items():
                self._wrapped(literal("\n".join(block.items)), indent)
            case document.Table():
                self._table(block, indent)
            case document.Card():
                self._titled(block.title, block.blocks, indent)
            case document.Fold(is_open=True):
                self._titled(block.summary, block.blocks, indent)
            case document.More() if not self._verbose:
                self._wrapped(literal(f"{block.summary}. The page and verbose=true show them.", "dim"), indent)
            case document.More():
                self.blocks(block.blocks, indent)
            case document.Panels():
                for panel in block.panels:
                    self.blocks(panel, indent)

    def _titled(self, title: Text, blocks: Iterable[Block], indent: int) -> None:
        self.whole(_styled(title, "bold"), indent)
        self.blocks(blocks, indent + INDENT)

    def _table(self, table: Table, indent: int) -> None:
        grid = rich.table.Table(box=None, pad_edge=False, header_style="")
        for column in table.columns:
            is_number = column.kind == "number"
            grid.add_column(literal(column.title, "dim"), justify="right" if is_number else "left", overflow="fold")
        for rows in (table.rows, *(folded.rows for folded in table.folded)):
            for row in rows:
                grid.add_row(*map(_piece, row.cells))
        if grid.row_count:
            self._wrapped(grid, indent)
            self.gap()

    def _wrapped(self, content: rich.text.Text | rich.table.Table, indent: int) -> None:
        """The lines lose the spaces that pad them to the full width, which clutter logs."""
        for segments in self._console.render_lines(Padding(content, (0, 0, 0, indent)), pad=False):
            line = rich.text.Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            line.rstrip()
            self.whole(line)
