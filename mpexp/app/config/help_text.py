"""The part of --keys that says what each key means."""

import textwrap

from mpexp.app.config.keys import KEYS
from mpexp.app.config.schema.declaration import Declaration
from mpexp.settings import TASKS

WIDTH = 120


def describe_keys() -> str:
    indent = max(map(len, KEYS)) + 2
    paragraphs = [
        textwrap.fill(_describe(declaration), WIDTH, initial_indent=name.ljust(indent), subsequent_indent=" " * indent)
        for name, declaration in KEYS.items()
    ]
    return "\n".join(paragraphs)


def _describe(declaration: Declaration) -> str:
    sentences = [declaration.meaning]
    if declaration.values is not None:
        sentences.append(f"Values: {declaration.values.describe()}.")
    if declaration.read_by != TASKS:
        tasks = [f"{task} -m" if task in declaration.sweep_only_for else task for task in declaration.read_by or ()]
        sentences.append(f"Tasks: {', '.join(tasks)}.")
    return " ".join(sentences)
