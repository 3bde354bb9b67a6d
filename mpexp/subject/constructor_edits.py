"""Gives `dtype="float32"` to some of the user's calls of constructors: in the text, and in a build."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import keras

from mpexp.keras_support import internals
from mpexp.keras_support.building import Builder, Construction
from mpexp.keras_support.origins import users_call
from mpexp.parts.edits import CallSite, Edit, call_at, keyword_in, with_keyword


@dataclass(frozen=True)
class ConstructorEdits:
    sites: dict[CallSite, bool]
    """Whether each call names a dtype already."""
    classes: frozenset[type]
    """Those that the calls create."""
    edits: list[Edit]

    @staticmethod
    def of(parts: Sequence[Any], rehearsal: Construction) -> "ConstructorEdits | None":
        """Gives None unless the user's code calls the constructor of one of the parts, in a text that can be edited."""
        origins = (rehearsal.origins.get(id(part)) for part in parts)
        sites = list(dict.fromkeys(origin.call for origin in origins if origin and origin.call))
        calls = {site: call_at(site) for site in sites}
        known = {site: call for site, call in calls.items() if call}
        if not sites or len(known) < len(sites):
            return None
        return ConstructorEdits(
            {site: keyword_in(call, "dtype") is not None for site, call in known.items()},
            frozenset(type(part) for part in rehearsal.made if rehearsal.origins[id(part)].call in known),
            [with_keyword(site.file, call, "dtype", '"float32"') for site, call in known.items()],
        )

    def build(self, users_builder: Builder) -> keras.Model:
        """Runs the builder as if its text were edited, so each call gets the argument however often it runs.

        This serves a builder that cannot be imported anew, such as one in a notebook.
        """
        with ExitStack() as hooks:
            for kind in self.classes:
                hooks.enter_context(internals.replaced(kind, "__init__", self._with_float32))
            return users_builder()

    def _with_float32(self, initialise: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(initialise)
        def edited(*args: Any, **kwargs: Any) -> None:
            site = users_call(within=2)
            if site is None or site not in self.sites:
                return initialise(*args, **kwargs)
            if self.sites[site]:
                del kwargs["dtype"]
            return initialise(*args, **kwargs, dtype="float32")

        # Keras derives a layer's config from this signature, and does not follow `__wrapped__`.
        edited.__signature__ = inspect.signature(initialise)  # type: ignore[attr-defined]
        return edited
