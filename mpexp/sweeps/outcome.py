"""What one job leaves behind: enough to summarise and draw it later, on any machine."""

import json
import math
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, TypeVar

from mpexp.evidence import Evidence, LayerDtypes, Misfit, Unexamined
from mpexp.report import SCHEMA_VERSION, Coverage, Culprit, Finding, Repair, Report, TradePoint
from mpexp.reports.gradients import GradientFigures
from mpexp.reports.traces import Curves, StageFigures, Traces, traces_of
from mpexp.settings import Execution
from mpexp.worth import Cost

EXIT_STATUS = {"pass": 0, "inconclusive": 0, "fail": 3, "error": 1}
SEVERITY = ("pass", "inconclusive", "fail", "error")

Record = TypeVar("Record")


def worst(verdicts: Iterable[str]) -> str:
    return max(verdicts, key=SEVERITY.index)


@dataclass(frozen=True)
class Outcome:
    task: str
    name: str
    report: Report
    """The job's report, without its evidence."""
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
    patch: dict[str, str] | None = None
    """The `file` that puts the user's code under the policy that passed, and the `folder` in which it applies."""
    directions: dict[str, str | None] = field(default_factory=dict)
    """Whether Keras takes the `min` or the `max` for the best, for each of the model's metrics by its own name."""
    loss: str | None = None
    """A digest of what the model minimises. Losses with different ones cannot be compared."""
    overridden: list[str] | None = None
    """These settings are not at their defaults. Version 1 of the settings lacks the list: see `matching`."""
    commit: str | None = field(default=None, compare=False)
    """The commit that it ran from, in words. It comes from the run's tags, and is not stored here."""

    @property
    def traces(self) -> Traces:
        return Traces(self.curves, self.gradients, self.stages, self.dtypes)

    def with_evidence(self, evidence: Evidence) -> "Outcome":
        return replace(self, **vars(traces_of(evidence)))

    def to_json(self) -> str:
        content = {
            **{name: value for name, value in vars(self).items() if name != "commit"},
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
            report=read_report(_pins_in(content["settings"]) | content["report"]),
            curves=curves and Curves(**{name: list(map(float, values)) for name, values in curves.items()}),
            gradients=content.get("gradients") and GradientFigures.from_dict(content["gradients"]),
            stages=tuple(_stage(**stage) for stage in content["stages"]),
            dtypes=tuple(_record(LayerDtypes, layer) for layer in content["dtypes"]),
        )


def _spelt(value: Any) -> Any:
    """Spells non-finite numbers as the text that `float` reads back, since strict JSON has no word for them."""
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


def _pins_in(settings: dict[str, str]) -> dict[str, list[str]]:
    """An earlier release stored the pins only in the settings, as JSON. A secret there is a digest, and names none."""
    pins = {}
    for key in ("keep_float32", "keep_bfloat16"):
        try:
            stored = json.loads(settings.get(f"policy.{key}", "[]"))
        except ValueError:
            continue
        if isinstance(stored, list):
            pins[key] = [str(pin) for pin in stored]
    return pins


def _with_change(repair: dict[str, Any]) -> dict[str, Any]:
    """An earlier release stored a change of policy only as the start of the override."""
    if "change" in repair or not repair["override"]:
        return repair
    change = repair["override"].partition("policy.keep_")[0].strip()
    return {**repair, "change": change or None}


def _point(content: dict[str, Any]) -> TradePoint:
    return _record(TradePoint, content, harm=math.inf if content["harm"] is None else content["harm"])


def read_report(content: dict[str, Any]) -> Report:
    """Reads a report back from what `Report.to_dict` gave."""

    def tuples(record: dict[str, Any]) -> dict[str, Any]:
        return {name: tuple(value) if isinstance(value, list) else value for name, value in record.items()}

    coverage, cost, repair = content.get("coverage"), content.get("cost"), content["repair"]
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
        repair=repair
        and _record(Repair, tuples(_with_change(repair)), curve=tuple(map(_point, repair.get("curve", ())))),
        coverage=coverage and _record(Coverage, coverage, unexamined=tuple(unexamined)),
        cost=cost and _record(Cost, cost, misfits=tuple(_record(Misfit, tuples(one)) for one in cost["misfits"])),
    )
