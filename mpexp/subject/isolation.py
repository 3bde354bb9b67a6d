"""Sets everything global that an audit needs, and puts it back afterwards."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mpexp import backend
from mpexp.errors import raise_if_out_of_memory
from mpexp.keras_support import internals
from mpexp.keras_support.building import preserved_random_state
from mpexp.subject.draws import paired_draws


@contextmanager
def isolated(device: backend.Device, masks_in: Callable[[], str]) -> Iterator[set[str]]:
    """Gives the backend's cautions, as they arise."""
    with (
        preserved_random_state(),
        backend.preserved_seeds(),
        internals.audit_scope(),
        backend.active().running_on(device.kind) as cautions,
        backend.active().on_one_device(),
        paired_draws(masks_in),
        np.errstate(all="ignore"),
        _each_warning_once(),
        internals.operations_at_their_lines(),
    ):
        try:
            yield cautions
        except Exception as error:
            raise_if_out_of_memory(error)
            raise


@contextmanager
def _each_warning_once() -> Iterator[None]:
    """An audit calls every layer many times over."""
    show, shown = warnings.showwarning, set()

    def show_new(message: Warning | str, *place: Any, **options: Any) -> None:
        # Keras warns of "unbuilt state" just before the crash that the report explains.
        if str(message) not in shown and "looks like it has unbuilt state" not in str(message):
            shown.add(str(message))
            show(message, *place, **options)

    with warnings.catch_warnings():
        warnings.showwarning = show_new
        yield
