"""This writer gives one self-contained page: no script, no sibling file, no network."""

from functools import cache

import jinja2
from markupsafe import Markup

from mpexp.reports.document import Document, pieces
from mpexp.reports.wording import printable


def page(content: Document) -> str:
    return printable(_template().render(**vars(content)))


def framed_page(content: Document) -> str:
    """A frame keeps the page's style out of a notebook's."""
    frame = Markup('<iframe sandbox srcdoc="%s" style="width: 100%%; height: 720px; border: 0"></iframe>')
    return frame % page(content)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mpexp.reports.writers", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["kind"] = lambda value: type(value).__name__
    environment.filters["pieces"] = pieces
    environment.filters["path"] = lambda where: Markup("/<wbr>").join(where.split("/"))
    return environment.get_template("page.html")
