"""How far each half-precision layer is from overflowing, and the warning before it does."""

import math
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np

from mpexp.backend.probes import OUTPUT, Probe
from mpexp.backend.protocol import StepGradients
from mpexp.formats.floats import format_of
from mpexp.watching.trend import NEAR, Trend

MOST_WAITING = 64


class HeadroomWarning(RuntimeWarning):
    """A layer's values are growing towards an overflow. Steps count from 0, at the start of `fit`."""

    def __init__(self, message: str, where: str = "", step: int = 0, expected_step: int = 0) -> None:
        super().__init__(message)
        self.where, self.step, self.expected_step = where, step, expected_step


class Headroom:
    def __init__(self, probes: dict[Probe, int], model_name: str, per_layer: bool) -> None:
        """`probes` grows as steps are traced."""
        self._live, self._model_name, self._per_layer = probes, model_name, per_layer
        self.warned: set[str] = set()
        self._waiting: list[np.ndarray] = []
        self._start([])
        self.overflowed: Probe | None = None
        """The first that is not finite in the latest step, although it has been."""
        self.newly_infinite: Probe | None = None
        """The first that is not finite in the latest step, and in none before."""

    def add(self, step: int, magnitudes: np.ndarray) -> dict[str, float]:
        """Warns if need be, and gives the logs."""
        if len(self._live) != len(self._probes):
            self._start(list(self._live))
        if not self._probes:
            return {}
        missing = len(self._probes) - len(magnitudes)
        if missing:
            magnitudes = np.pad(magnitudes, (0, missing))
        self._waiting.append(magnitudes)
        # Far from every limit nothing can be foreseen, and the trend takes a row of steps faster than single ones.
        share = float((magnitudes / self._largest).max())
        if 0 < share < 2**-NEAR and len(self._waiting) < MOST_WAITING and not self._per_layer:
            self.overflowed = self.newly_infinite = None
            return {"headroom": -math.log2(share)}
        rows, self._waiting = np.array(self._waiting), []
        known = rows < np.inf
        self._was_finite |= known.any(axis=0)
        for levels in np.log2(np.where(known & (rows > 0), rows, np.nan) / self._largest):
            steps = self._trend.add(levels)
        if steps is not None:
            for slot in np.flatnonzero(steps < np.inf):
                self._warn(self._probes[slot], step, step + math.ceil(steps[slot]), float(levels[slot]))
        new = ~known[-1] & ~self._was_infinite
        self._was_infinite |= new
        self.newly_infinite = self._probes[new.argmax()] if new.any() else None
        # What has never been finite is taken for a mask.
        broken = self._was_finite & ~known[-1]
        self.overflowed = self._probes[broken.argmax()] if broken.any() else None
        bits = np.where(broken, 0.0, np.fmin(-levels, self._ranges))
        logs = {"headroom": float(bits.min())}
        if self._per_layer:
            logs |= {f"headroom/{where}": float(bits[slots].min()) for where, slots in self._layers.items()}
        return logs

    def state(self) -> dict[str, Any]:
        return {
            "probes": list(map(list, self._probes)),
            "warned": sorted(self.warned),
            "waiting": np.array(self._waiting),
            "was_finite": self._was_finite,
            "was_infinite": self._was_infinite,
            "trend": self._trend.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Under another precision the probes are others, and it starts anew."""
        probes = [Probe(*probe) for probe in state["probes"]]
        if probes[: len(self._live)] != list(self._live):
            return
        self._live.update({probe: slot for slot, probe in enumerate(probes)})
        self._start(probes)
        self.warned, self._waiting = set(state["warned"]), list(state["waiting"])
        self._was_finite, self._was_infinite = state["was_finite"], state["was_infinite"]
        self._trend.restore(state["trend"])

    def _start(self, probes: list[Probe]) -> None:
        formats = [format_of(probe.dtype) for probe in probes]
        self._probes, self._trend, self._was_finite = probes, Trend(), np.zeros(len(probes), bool)
        self._was_infinite = np.zeros(len(probes), bool)
        self._largest = np.array([one.largest for one in formats])
        self._ranges = np.log2(self._largest / [one.smallest_subnormal for one in formats])
        self._waiting = []
        self._layers: dict[str, list[int]] = {}
        for slot, probe in enumerate(probes):
            self._layers.setdefault(probe.where, []).append(slot)

    def _warn(self, probe: Probe, step: int, expected: int, level: float) -> None:
        where = probe.where
        if where in self.warned:
            return
        self.warned.add(where)
        largest = format_of(probe.dtype).largest
        pin = f'Build it with dtype="float32", or pin it with keep_float32={[where]!r}.'
        if where == self._model_name:
            pin = "Cast it to float32 in the model's call."
        message = (
            f"{where}: {subject_of(probe)} has grown to {largest * 2**level:,.5g} by step {step:,}, and at this pace "
            f"overflows {probe.dtype} (largest {largest:,.5g}) near step {expected:,}. {pin}"
        )
        warnings.warn(HeadroomWarning(message, where, step, expected), stacklevel=2)


def subject_of(probe: Probe) -> str:
    return "its output" if probe.kind == OUTPUT else f"a {probe.kind} inside it".replace("a e", "an e")


class Underflow:
    """The share of each half-precision layer's gradient that is subnormal, and so is losing its digits."""

    def __init__(self, per_layer: bool) -> None:
        self._per_layer, self._sizes = per_layer, (0, 0)
        self._layers: list[str] = []

    def logs(self, step: StepGradients, weights: Collection[str], probes: Collection[Probe]) -> dict[str, float]:
        """`weights` and `probes` may have grown since the step, or be growing in another thread."""
        if self._sizes != (len(step.norms), len(probes)):
            self._sizes = len(step.norms), len(probes)
            half = {probe.where for probe in list(probes)}
            owners = [name.rpartition("/")[0] for name in list(weights)[: len(step.norms)]]
            self._layers = [where for where in dict.fromkeys(owners) if where in half]
            places = {where: index for index, where in enumerate(self._layers)}
            self._owners = np.array([places.get(where, len(places)) for where in owners], int)
        if not self._layers or step.underflows is None:
            return {}
        count = len(self._layers)
        columns = (*step.underflows.T, step.norms != 0)
        subnormal, nonzero, alive = (np.bincount(self._owners, column)[:count] for column in columns)
        # A gradient that is zero throughout has underflowed as far as can be told.
        shares = np.where(alive > 0, subnormal / np.maximum(nonzero, 1), 1.0).tolist()
        by_layer = zip(self._layers, shares, strict=True) if self._per_layer else ()
        return {"underflow": max(shares), **{f"underflow/{where}": share for where, share in by_layer}}
