"""How an audit tells a progress bar or a tracker what it is doing."""

from typing import Protocol


class TrainingProgress(Protocol):
    def begin(self, stage: str, steps: int | None) -> None:
        """One of `building`, `scan`, `baseline`, `candidate`, `replay`, `noise floor`, `search` and `repair` starts."""

    def step(self, index: int, metrics: dict[str, float]) -> None:
        """A training step of `baseline` or `candidate` ended.

        The keys are `loss`, `grad_norm`, `grad_norm/<where>/<weight name>`, `loss_scale` and `skipped_steps`.
        """

    def epoch(self, step: int, metrics: dict[str, float]) -> None:
        """An epoch ended with that step. The keys are `epoch`, `learning_rate` and those of `fit`'s logs."""


class Progress(TrainingProgress, Protocol):
    def tell(self, verdict: str) -> None:
        """The verdict is known, and a search begins."""


class Silent:
    def tell(self, verdict: str) -> None:
        pass

    def begin(self, stage: str, steps: int | None) -> None:
        pass

    def step(self, index: int, metrics: dict[str, float]) -> None:
        pass

    def epoch(self, step: int, metrics: dict[str, float]) -> None:
        pass
