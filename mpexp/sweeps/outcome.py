"""What one job leaves behind: enough to summarise and draw it later, on any machine."""

import json
import math
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, TypeVar

import numpy as np

from mpexp.evidence import Evidence, LayerDtypes, Misfit, Unexamined
from mpexp.report import SCHEMA_VERSION, Coverage, Culprit, Finding, Repair, Report
from mpexp.settings import Execution
from mpexp.sweeps.gradients import GradientFigures, gradient_figures
from mpexp.worth import Cost

CURVE_POINTS = 100
EXIT_STATUS = {"pass": 0, "inconclusive": 0, "fail": 3, "error": 1}
SEVERITY = ("pass", "inconclusive", "fail", "error")

Record = TypeVar("Record")


def worst(verdicts: Iterable[str]) -> str:
    return max(verdicts, key=SEVERITY.index)


@dataclass(frozen=True)
class Curves:
    """Both trainings, cut into at most `CURVE_POINTS` stretches of steps. NaN where the candidate has no value."""

    steps: list[float]
    baseline: list[float]
    candidate: list[float]
    """Mean losses."""
    loss_scale: list[float]
    """The lowest in each stretch."""
    skipped: list[float]
    """The running total."""


@dataclass(frozen=True)
class StageFigures:
    """The part of a `Replay` that is drawn."""

    where: str
    output_error: float
    gradient_error: float | None
    state_error: float | None
    largest: float
    smallest: float
    underflow_share: float

    @property
    def error(self) -> float:
        """The worst of the three errors. NaN counts as infinite."""
        errors = (self.output_error, self.gradient_error, self.state_error)
        return max((math.inf if math.isnan(error) else error for error in errors if error is not None), default=0.0)


@dataclass(frozen=True)
class Outcome:
    task: str
    name: str
    report: Report
    """Without its evidence."""
    settings: dict[str, str]
    """The flat configuration, less the seed. Outcomes with equal settings are samples of one comparison."""
    conditions: dict[str, str] = field(default_factory=dict)
    """What the settings leave open: the kind of device and the content of the files. Empty if never learnt."""
    number: int = 0
    """The job's number in its sweep."""
    finished: float = field(default_factory=time.time)
    seconds: float | None = None
    """How long the job took."""
    curves: Curves | None = None
    gradients: GradientFigures | None = None
    stages: tuple[StageFigures, ...] = ()
    dtypes: tuple[LayerDtypes, ...] = ()
    calibration: dict[str, Any] | None = None
    """The content of a calibration's own file."""
    job: str | None = None
    """What tells it from the other jobs of its sweep, also when that is resumed."""
    params: dict[str, str] = field(default_factory=dict)
    """What really ran, as MLflow has it."""
    model: str | None = None
    """The file that a training wrote."""
    directions: dict[str, str | None] = field(default_factory=dict)
    """For each of the model's metrics by its own name: whether Keras takes its `min` or its `max` for the best."""
    loss: str | None = None
    """A digest of what the model minimises. Losses with different ones cannot be compared."""
    overridden: list[str] | None = None
    """These settings are not at their defaults. Version 1 of the settings lacks the list: see `matching`."""

    def with_evidence(self, evidence: Evidence) -> "Outcome":
        stages = tuple(_record(StageFigures, vars(replay)) for replay in evidence.replays)
        count = len(evidence.baseline.losses)
        gradients = gradient_figures(evidence.baseline, evidence.candidate, _starts(count)) if count else None
        return replace(self, curves=_curves(evidence), gradients=gradients, stages=stages, dtypes=evidence.dtypes)

    def to_json(self) -> str:
        content = {
            **vars(self),
            "schema_version": SCHEMA_VERSION,
            "report": self.report.to_dict(),
            "curves": self.curves and _spelt(vars(self.curves)),
            "gradients": self.gradients and _spelt(vars(self.gradients)),
            "stages": [_spelt(vars(stage)) for stage in self.stages],
            "dtypes": [asdict(layer) for layer in self.dtypes],
        }
        return json.dumps(content, allow_nan=False)

    @staticmethod
    def from_json(text: str) -> "Outcome":
        content = json.loads(text)
        if content["schema_version"] != SCHEMA_VERSION:
            raise ValueError(f"its schema_version is {content['schema_version']}, not {SCHEMA_VERSION}")
        curves = content["curves"]
        return _record(
            Outcome,
            content,
            report=read_report(content["report"]),
            curves=curves and Curves(**{name: list(map(float, values)) for name, values in curves.items()}),
            gradients=content.get("gradients") and GradientFigures.from_dict(content["gradients"]),
            stages=tuple(_stage(**stage) for stage in content["stages"]),
            dtypes=tuple(_record(LayerDtypes, layer) for layer in content["dtypes"]),
        )


def _starts(steps: int) -> np.ndarray:
    return np.arange(0, steps, math.ceil(steps / CURVE_POINTS))


def _curves(evidence: Evidence) -> Curves | None:
    count, candidate = len(evidence.baseline.losses), evidence.candidate
    if not count:
        return None
    starts = _starts(count)
    sizes = np.diff(starts, append=count)

    def padded(values: Any) -> np.ndarray:
        values = np.asarray(values, np.float64)[:count]
        return np.concatenate([values, np.full(count - len(values), np.nan)])

    def mean(values: Any) -> list[float]:
        with np.errstate(invalid="ignore", over="ignore"):
            return (np.add.reduceat(padded(values), starts) / sizes).tolist()

    return Curves(
        steps=mean(np.arange(count)),
        baseline=mean(evidence.baseline.losses),
        candidate=mean(candidate.losses if candidate else []),
        loss_scale=np.fmin.reduceat(padded(candidate.loss_scales if candidate else []), starts).tolist(),
        skipped=np.fmax.reduceat(padded(np.cumsum(candidate.skipped) if candidate else []), starts).tolist(),
    )


def _spelt(value: Any) -> Any:
    """Non-finite numbers as the text that `float` reads back, since strict JSON has no word for them."""
    if isinstance(value, dict):
        return {key: _spelt(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spelt(item) for item in value]
    if value is None or isinstance(value, str):
        return value
    return float(value) if math.isfinite(value) else str(float(value))


def _record(kind: type[Record], content: dict[str, Any], **changes: Any) -> Record:
    names = {item.name for item in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in {**content, **changes}.items() if name in names})


def _stage(where: str, **numbers: Any) -> StageFigures:
    values: dict[str, Any] = {name: None if value is None else float(value) for name, value in numbers.items()}
    return StageFigures(where, **values)


def read_report(content: dict[str, Any]) -> Report:
    """The inverse of `Report.to_dict`."""

    def tuples(record: dict[str, Any]) -> dict[str, Any]:
        return {name: tuple(value) if isinstance(value, list) else value for name, value in record.items()}

    coverage, cost = content.get("coverage"), content.get("cost")
    unexamined = (_record(Unexamined, one) for one in (coverage or {}).get("unexamined", ()))
    return _record(
        Report,
        tuples(content),
        execution=content["execution"] and Execution(content["execution"]),
        metrics={
            side: {name: math.nan if value is None else value for name, value in values.items()}
            for side, values in content["metrics"].items()
        },
        findings=tuple(_record(Finding, finding) for finding in content["findings"]),
        culprits=tuple(_record(Culprit, culprit) for culprit in content["culprits"]),
        repair=content["repair"] and _record(Repair, tuples(content["repair"])),
        coverage=coverage and _record(Coverage, coverage, unexamined=tuple(unexamined)),
        cost=cost and _record(Cost, cost, misfits=tuple(_record(Misfit, tuples(one)) for one in cost["misfits"])),
    )
