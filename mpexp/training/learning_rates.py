"""The `schedule` group. Each is called with the peak rate and the run's steps, which are None if unknown."""

from collections.abc import Sequence

from keras.optimizers import schedules

from mpexp.errors import DataError


def constant(peak: float, steps: int | None) -> float:
    return peak


def cosine(peak: float, steps: int | None, *, warmup: float = 0.05, floor: float = 0.0) -> schedules.CosineDecay:
    steps = _known(steps)
    rising = min(round(warmup * steps), steps - 1)
    if not rising:
        return schedules.CosineDecay(peak, steps, floor)
    # From above zero, so that the first step counts.
    return schedules.CosineDecay(peak / (rising + 1), steps - rising, floor, warmup_target=peak, warmup_steps=rising)


def step(
    peak: float, steps: int | None, *, milestones: Sequence[float] = (0.5, 0.75), factor: float = 0.1
) -> schedules.PiecewiseConstantDecay:
    # A boundary is the last step at the higher rate.
    boundaries = [max(round(share * _known(steps)) - 1, 0) for share in sorted(milestones)]
    return schedules.PiecewiseConstantDecay(boundaries, [peak * factor**drops for drops in range(len(boundaries) + 1)])


def _known(steps: int | None) -> int:
    if steps is None:
        raise DataError(
            "The schedule follows the run's length, and the data does not know its own. Add train.steps_per_epoch=N."
        )
    return steps
