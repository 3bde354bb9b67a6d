"""Each writer gives every kind of block, without knowing what it tells."""

from html import escape
from typing import get_args

import pytest
from markdown_it import MarkdownIt

from mpexp.reports import document
from mpexp.reports.document import Column, Document, Paragraph, Row, Section, Verdict
from mpexp.reports.writers.html import page
from mpexp.reports.writers.markdown import markdown
from mpexp.reports.writers.terminal import print_document
from mpexp.reports.writers.text import plain_text

WORD = "<i>word"
INSIDE = [Paragraph(WORD)]
TOLD = [
    document.Heading(WORD),
    Paragraph((document.badge("warn"), document.Span(WORD, "strong"))),
    document.Code([WORD]),
    document.Items([WORD]),
    document.Table([Column("title")], [Row([WORD])]),
    document.Card("title", INSIDE, "fail"),
    document.Fold("summary", INSIDE, is_open=True),
    document.More("summary", INSIDE),
    document.Panels([INSIDE]),
]


def holding(*blocks):
    return Document(Verdict("pass", "subject"), [Section([block]) for block in blocks])


@pytest.fixture
def printed(capsys):
    def printed(content):
        print_document(content, verbose=True)
        return capsys.readouterr().out

    return printed


def test_these_tests_know_every_kind_of_block():
    assert {*map(type, TOLD), document.Figure, document.Drawing} == set(get_args(document.Block))


@pytest.mark.parametrize("block", TOLD, ids=lambda block: type(block).__name__)
def test_a_block_reaches_every_output_as_text(block, printed):
    content = holding(block)
    assert WORD in plain_text(content)
    assert WORD in printed(content)
    assert (WORD if isinstance(block, document.Code) else r"\<i\>word") in markdown(content)
    assert (escape(WORD) in page(content), WORD in page(content)) == (True, False)


@pytest.mark.parametrize("text", ["- 1 is low", "---", "+ more", "3. Then", "1) one", "    indented", "0.5 is half"])
def test_a_paragraph_of_markdown_stays_a_paragraph(text):
    assert f"<p>{text.strip()}</p>" in MarkdownIt("commonmark").render(markdown(holding(Paragraph(text))))


def test_only_a_page_draws(printed):
    calls = []

    def draw():
        calls.append("drawn")
        return [document.Figure("<svg></svg>")]

    content = holding(document.Drawing(draw))
    assert (plain_text(content), printed(content)) == ("PASS  subject", "PASS  subject\n\n")
    assert (markdown(content), calls) == ("## PASS: subject\n", [])
    assert "<svg></svg>" in page(content)


def test_a_closed_fold_is_left_out_where_nothing_folds(printed):
    content = holding(document.Fold("summary", [Paragraph("hidden")]))
    outputs = plain_text(content), printed(content), markdown(content), page(content)
    assert ["hidden" in output for output in outputs] == [False, False, True, True]


def test_folded_rows_are_left_out_of_plain_text_alone(printed):
    content = holding(document.Table([Column()], [], [document.FoldedRows("summary", [Row(["hidden"])])]))
    outputs = plain_text(content), printed(content), markdown(content), page(content)
    assert ["hidden" in output for output in outputs] == [False, True, True, True]


def test_the_terminal_and_plain_text_begin_with_the_verdict(printed):
    content = holding(Paragraph("major"), Paragraph("minor"))
    assert plain_text(content).splitlines() == ["PASS  subject", "major", "minor"]
    assert printed(content).splitlines() == ["PASS  subject", "", "major", "", "minor", ""]


def test_the_terminal_never_wraps_code(printed):
    command = " ".join(["key=value"] * 40)
    assert f"  {command}\n" in printed(holding(document.Card("title", [document.Code([command])], "pass")))
