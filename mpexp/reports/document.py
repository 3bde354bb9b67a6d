"""A document is a verdict and sections of plain blocks. Its text is never markup: each writer escapes it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mpexp.reports.wording import nearby


@dataclass(frozen=True)
class Span:
    text: str
    style: Literal["strong", "quiet", "name", "operation"]
    """A `name` is the user's, such as a layer's path. An `operation` is a framework's, and is one dotted word."""


@dataclass(frozen=True)
class Badge:
    """A badge is text in capitals, in the colour of a status."""

    text: str
    status: str


def badge(status: str) -> Badge:
    return Badge(status, status)


@dataclass(frozen=True)
class Link:
    """A link leads to a section of the installed manual."""

    file: Path
    anchor: str

    @property
    def text(self) -> str:
        return f"{nearby(str(self.file))}#{self.anchor}"


Piece = str | Span | Badge | Link
Text = str | tuple[Piece, ...]


def with_operations(message: str, where: str) -> Text:
    """Backticks in the message mark an operation, unless they are part of the layer's own name."""
    if "`" in where:
        return message
    parts = re.split(r"`([\w.]+)`", message)
    return tuple(Span(part, "operation") if index % 2 else part for index, part in enumerate(parts))


def pieces(text: Text) -> tuple[Piece, ...]:
    return (text,) if isinstance(text, str) else text


@dataclass(frozen=True)
class Heading:
    text: str
    level: Literal[2, 3] = 3


@dataclass(frozen=True)
class Paragraph:
    text: Text
    quiet: bool = False
    wraps: bool = True
    """A terminal leaves the line whole if this is false, so that a path in it can be copied."""


@dataclass(frozen=True)
class Code:
    """Code keeps its lines, so that it can be copied."""

    lines: Sequence[str]


@dataclass(frozen=True)
class Items:
    items: Sequence[str]


@dataclass(frozen=True)
class Column:
    title: str = ""
    kind: Literal["text", "number", "name"] = "text"


@dataclass(frozen=True)
class Row:
    cells: Sequence[str | Badge]
    note: str = ""
    """A note is a sentence about the row. Only HTML and Markdown have room for it."""


@dataclass(frozen=True)
class FoldedRows:
    """These rows wait behind their summary. The terminal lists them with the others, and plain text leaves them out."""

    summary: str
    rows: Sequence[Row]


@dataclass(frozen=True)
class Table:
    """A table without rows is not shown."""

    columns: Sequence[Column]
    rows: Sequence[Row]
    folded: Sequence[FoldedRows] = ()
    dense: bool = False


@dataclass(frozen=True)
class Figure:
    svg: str
    """This is the only markup in a document. It must come from `canvas.svg`, which escapes its labels."""


@dataclass(frozen=True)
class Card:
    """A card sets one matter apart, such as a culprit."""

    title: Text
    blocks: Sequence["Block"]
    status: str


@dataclass(frozen=True)
class Fold:
    """The reader opens and closes a fold. An output that cannot do so shows an open one, and omits a closed one."""

    summary: str
    blocks: Sequence["Block"]
    is_open: bool = False


@dataclass(frozen=True)
class More:
    """The rest of a long series waits behind its summary. Text and Markdown just go on with it."""

    summary: str
    blocks: Sequence["Block"]


@dataclass(frozen=True)
class Panels:
    """Panels stand side by side on a wide page."""

    panels: Sequence[Sequence["Block"]]


@dataclass(frozen=True)
class Drawing:
    """Only a page shows these blocks. They are composed when it asks, since charts take longer than a small audit."""

    compose: Callable[[], Sequence["Block"]]


Block = Heading | Paragraph | Code | Items | Table | Figure | Card | Fold | More | Panels | Drawing


@dataclass(frozen=True)
class Section:
    blocks: Sequence[Block]
    side: Literal["left", "right"] | None = None
    """A wide page begins with two columns, of the sections that have a side."""
    is_detail: bool = False
    """The terminal shows a detail only when it is asked to."""


@dataclass(frozen=True)
class Verdict:
    status: str
    subject: str
    """The subject is what was judged."""
    facts: str = ""
    advice: str = ""
    is_urgent: bool = False
    """The terminal and plain text give the advice only if it is urgent."""
    name: str = ""
    """A page is headed by this name, or else by the subject."""

    @property
    def line(self) -> str:
        return f"{self.subject}: {self.facts}" if self.facts else self.subject


@dataclass(frozen=True)
class Document:
    verdict: Verdict
    sections: Sequence[Section]
    """The most important comes first."""
    opening: Sequence[Block] = ()
    """These blocks answer the reader's question, and come even before the verdict."""
