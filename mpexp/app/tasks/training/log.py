"""Sends a training's steps and epochs to MLflow and the terminal, alike whether or not it was ever stopped."""

from collections import defaultdict
from typing import Any

import numpy as np

from mpexp.app.tasks.job import Job, of_the_epoch
from mpexp.reports import messages, wording
from mpexp.training.checkpoints import Checkpoint

LOGGED_STEPS = 2000
"""About this many of a run's steps go to MLflow, and the last of each epoch."""
UNCOUNTED_STRIDE = 10
"""One in this many, while the run's length is unknown."""
DRAWN = ("loss", "headroom")


class TrainingLog:
    """Logs a training's progress. It leaves interrupts to the checkpointer, so that they land between two steps."""

    def __init__(self, job: Job, steps: int | None) -> None:
        self._job, self.begin = job, job.begin
        self._stride = max(steps // LOGGED_STEPS, 1) if steps else UNCOUNTED_STRIDE
        self._logged = -self._stride
        self._unlogged: tuple[dict[str, float], int] | None = None
        self.drawn: dict[int, dict[str, float]] = {}
        """The logged values that the training's charts show, by step."""

    def step(self, index: int, metrics: dict[str, float]) -> None:
        if self._unlogged and "headroom" in metrics.keys() & self._unlogged[0].keys():
            # A dip between two logged steps must show.
            metrics = metrics | {"headroom": min(metrics["headroom"], self._unlogged[0]["headroom"])}
        self._unlogged = metrics, index
        if index >= self._logged + self._stride:
            self._send_step()
        self._job.progress.step(index, metrics)
        self._job.tracker.tick()

    def epoch(self, step: int, metrics: dict[str, float]) -> None:
        self._send_step()
        self._job.run.log_metrics(of_the_epoch(metrics), step)
        if self._job.launch.sweep_id is None:
            epochs = self._job.request.config.train.epochs
            messages.say(f"Epoch {metrics['epoch']}/{epochs}: {wording.logs_line(metrics)}")

    def state(self) -> dict[str, Any]:
        """Gives what a checkpoint keeps of the log.

        That includes the points that MLflow does not have yet, which would be lost if the process were killed.
        """
        drawn = [(name, step, value) for step, logs in self.drawn.items() for name, value in logs.items()]
        unsent = [(point.key, point.step, point.value) for point in self._job.run.unsent_points()]
        return {"logged": self._logged, "unlogged": self._unlogged, "curves": _curves([*drawn, *unsent])}

    def restore(self, checkpoint: Checkpoint) -> None:
        """Sends all that the checkpoint knows. A run that goes on drops what it has, and a new one keeps it."""
        state, by_step = checkpoint.observer, defaultdict[int, dict[str, float]](dict)
        self._logged, self._unlogged = state.get("logged", self._logged), state.get("unlogged")
        for name, curve in state.get("curves", {}).items():
            for step, value in curve:
                by_step[int(step)][name] = float(value)
        drawn = {step: _drawn(logs) for step, logs in sorted(by_step.items())}
        self.drawn = {step: logs for step, logs in drawn.items() if logs}
        for logs in checkpoint.epochs:
            by_step[int(logs["step"])] |= of_the_epoch(logs)
            self.drawn.setdefault(int(logs["step"]), _drawn(logs))
        for step, logs in sorted(by_step.items()):
            self._job.run.log_metrics(logs, step)

    def _send_step(self) -> None:
        if self._unlogged:
            metrics, step = self._unlogged
            self._job.run.log_metrics(metrics, step)
            self.drawn[step] = _drawn(metrics)
            self._logged, self._unlogged = step, None


def _drawn(metrics: dict[str, float]) -> dict[str, float]:
    return {name: metrics[name] for name in DRAWN if name in metrics}


def _curves(points: list[tuple[str, int, float]]) -> dict[str, np.ndarray]:
    """Gives an array for each name, whose rows are a step and its value."""
    curves = defaultdict[str, dict[int, float]](dict)
    for name, step, value in points:
        curves[name][step] = value
    return {name: np.array(list(curve.items()), np.float64) for name, curve in curves.items()}
