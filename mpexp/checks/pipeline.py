"""Whether the layers of a script's input pipeline harm its data."""

from dataclasses import dataclass

from mpexp.engine.judge import judge, worst
from mpexp.engine.limits import pipeline_limit
from mpexp.evidence import Evidence
from mpexp.observations import DATA, Doubt, Quantity
from mpexp.report import Finding


@dataclass(frozen=True)
class InputPipeline:
    """It says nothing of data that passes through no layer."""

    def __call__(self, evidence: Evidence) -> list[Finding]:
        limit = pipeline_limit(evidence)
        judged = worst(judge(one, limit) for one in evidence.observed(Quantity.PIPELINE))
        if judged is None:
            return []
        found, status = judged.observation, judged.status
        doubt = found.doubt
        if status == "pass" and found.matters and found.error > limit.fail:
            status, doubt = "warn", Doubt.OTHER_DATA
        message = f"{found.detail} {doubt or ''}".strip()
        return [Finding("input_pipeline", status, message, found.error, limit.fail, DATA.path)]
