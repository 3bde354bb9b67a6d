"""Foresees when growing magnitudes will reach their limit.

The numbers were chosen on simulated curves and on the late faults. A value that has been this high before is not
warned of, since sorted data climbs again in every epoch. Nor is growth that would level off if it went on slowing.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

NEAR = 8.0
"""No overflow is foreseen while more than this many bits of headroom are left. Every run starts with steep growth."""
STEPS_AHEAD, WINDOWS_AHEAD = 32, 1.5
"""A trend is followed this many steps or this many windows ahead, whichever is longer. 32 leaves 20 steps to act."""
WINDOWS, BLOCKS = 4, 4
"""A trend is read from so many windows of so many blocks, for blocks of 1, 2, 4... steps."""
STANDARD_ERRORS = 2.0
"""Each window must lie this many standard errors above the one before. Noise rarely does so three times running."""


@dataclass
class _Scale:
    means: deque[np.ndarray] = field(default_factory=lambda: deque(maxlen=WINDOWS * BLOCKS))
    peaks: deque[np.ndarray] = field(default_factory=lambda: deque(maxlen=BLOCKS))
    highest: np.ndarray | float = -np.inf
    """The highest mean among the blocks that are older than those kept."""
    count: int = 0


class Trend:
    """Follows the growth of several series at once. Its memory grows with the logarithm of the steps."""

    def __init__(self) -> None:
        self._scales: list[_Scale] = []

    def state(self) -> list[list[Any]]:
        return [[np.array(one.means), np.array(one.peaks), one.highest, one.count] for one in self._scales]

    def restore(self, state: list[list[Any]]) -> None:
        self._scales = [_Scale(highest=highest, count=count) for _, _, highest, count in state]
        for scale, (means, peaks, _, _) in zip(self._scales, state, strict=True):
            scale.means.extend(means)
            scale.peaks.extend(peaks)

    def add(self, levels: np.ndarray) -> np.ndarray | None:
        """`levels` is log2 of each magnitude over its limit, or NaN. Gives the steps until each is expected to reach 0.

        That is infinite where no overflow is in sight. None stands for all of them.
        """
        mean = peak = levels
        soonest = None
        for index in range(len(self._scales) + 1):
            if index == len(self._scales):
                self._scales.append(_Scale())
            scale = self._scales[index]
            if len(scale.means) == scale.means.maxlen:
                scale.highest = np.fmax(scale.highest, scale.means[0])
            scale.means.append(mean)
            scale.peaks.append(peak)
            scale.count += 1
            steps = _steps_left(scale, 2**index) if scale.count >= WINDOWS * BLOCKS else None
            if steps is not None:
                soonest = steps if soonest is None else np.minimum(soonest, steps)
            if scale.count % 2:
                break
            mean, peak = (scale.means[-2] + mean) / 2, np.fmax(scale.peaks[-2], peak)
        return soonest


def _steps_left(scale: _Scale, block: int) -> np.ndarray | None:
    # What climbs back to where it has been before, as in each epoch of sorted data, is not growing.
    rising = (scale.peaks[-1] > -NEAR) & (scale.means[-1] > scale.highest) & (scale.means[-1] > scale.means[0])
    if not rising.any():
        return None
    means, window = np.array(scale.means)[:, rising], BLOCKS * block
    gains = np.diff(means.reshape(WINDOWS, BLOCKS, -1).mean(axis=1), axis=0)
    # Successive differences measure the scatter without the slope.
    error = np.diff(means, axis=0).std(axis=0) / np.sqrt(BLOCKS)
    steady = (gains > STANDARD_ERRORS * error).all(axis=0)
    if not steady.any():
        return None
    columns, (first, second, last), error = np.flatnonzero(rising)[steady], gains[:, steady], error[steady]
    # Growth that may be slowing is taken to go on slowing at that rate, so that it may never arrive.
    pace = np.minimum(np.sqrt((last - STANDARD_ERRORS * error) / first), (last + error) / second).clip(max=1)
    # The last gain alone is believed only as far as it stands out from the noise.
    gain = np.clip(last - STANDARD_ERRORS * error, np.minimum((first + second + last) / 3, last), last)
    ahead = np.linspace(0, max(STEPS_AHEAD, WINDOWS_AHEAD * window), STEPS_AHEAD + 1)[1:, None]
    rise = np.cumsum(gain * pace ** (ahead / window + 1), axis=0) * ahead[0] / window
    arrived = np.fmax.reduce(scale.peaks)[columns] + rise >= 0
    steps = np.full(len(rising), np.inf)
    steps[columns] = np.where(arrived[-1], ahead[arrived.argmax(axis=0), 0], np.inf)
    return steps
