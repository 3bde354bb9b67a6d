"""Which pins a search tries, and in what order."""

import math
from collections.abc import Callable, Iterable, Sequence

from mpexp.diagnosis.in_updates import is_of_update
from mpexp.diagnosis.trials import Diagnosis
from mpexp.evidence import Evidence
from mpexp.observations import Doubt, Quantity
from mpexp.pins import OUTSIDE_LAYERS, covered_by
from mpexp.settings import Policy


def indicated(diagnosis: Diagnosis, first: Evidence, read_by_crash: Callable[[Policy], list[str]]) -> list[str]:
    """Gives the further pins that the culprits call for. After a crash outside the layers, that is what it read."""
    evidence = diagnosis.evidence
    culprits = [culprit.where for culprit in diagnosis.culprits if not is_of_update(culprit)]
    if not culprits:
        return []
    if evidence.crash and culprits[0] not in evidence.paths:
        return _open([*read_by_crash(evidence.policy), "input"], evidence)[:1]
    # A value that is too large for one layer after another is one fault, but each of them needs its pin.
    too_large = _beyond_range(evidence) if evidence is not first else []
    return outermost(_open([*culprits, *too_large], evidence))


def ranked(diagnosis: Diagnosis, first: Evidence) -> list[str]:
    """Gives every pin that could change the model: near the culprit, then by cost to the loss, and the blocks last.

    Quantized layers go before all others, since they round far more.
    """
    evidence = diagnosis.evidence
    known = evidence if evidence.replays else first
    costs: dict[str, float] = {}
    for replay in (*first.measurements, *known.measurements):
        costs[replay.where] = max(costs.get(replay.where, 0.0), replay.cost)
    parents = {path.rpartition("/")[0] for path in evidence.paths}
    leaves = sorted((path for path in evidence.paths if path not in parents), key=lambda path: -costs.get(path, 0.0))
    blocks = sorted((path for path in evidence.paths if path in parents), key=lambda path: -path.count("/"))
    near = _near(diagnosis.culprits[0].where, known) if diagnosis.culprits else []
    loss = ["loss"] if "loss" in evidence.created else []
    places = _open([*near, *leaves, "input", *loss, *blocks], evidence)
    quantized = set(evidence.quantized_layers)
    return sorted(places, key=lambda place: place not in quantized)


def outermost(pins: Sequence[str]) -> list[str]:
    """Leaves out those that another covers."""
    return [pin for pin in dict.fromkeys(pins) if not any(pin.startswith(f"{other}/") for other in pins)]


def _open(places: Iterable[str], evidence: Evidence) -> list[str]:
    """Keeps the places that can be pinned, and are not float32 yet. A crash while building leaves no dtypes."""
    pins = evidence.policy.keep_float32
    wide = covered_by(pins, dict.fromkeys(evidence.paths, "") | evidence.kinds) | set(pins)
    narrow = [layer.where for layer in evidence.dtypes if layer.compute != "float32"]
    holds_narrow = {"/".join(path.split("/")[:end]) for path in narrow for end in range(1, path.count("/") + 2)}
    wide |= {layer.where for layer in evidence.dtypes} - holds_narrow
    pinnable = {*evidence.paths, *OUTSIDE_LAYERS}
    return [place for place in dict.fromkeys(places) if place in pinnable and place not in wide]


def _near(where: str, evidence: Evidence) -> list[str]:
    """Gives what a stage reads and the block around it. For other code, gives where its experiment led."""
    sources = [source for replay in evidence.replays if replay.where == where for source in replay.sources]
    if where in evidence.paths:
        return [*sources, where.rpartition("/")[0]]
    seen = (one.mechanism for one in evidence.observations if where in (one.place.path, one.origin))
    rounding = [layer for mechanism in seen if mechanism for layer, _ in mechanism.before]
    own = outermost([path for path in evidence.paths if path.startswith(f"{where}/")])
    return [*rounding, *sources, *own, *evidence.heads]


def _beyond_range(evidence: Evidence) -> list[str]:
    outputs = [one for one in evidence.observed(Quantity.OUTPUT) if one.matters and one.doubt != Doubt.UNSETTLED]
    broken = [one.replay for one in outputs if one.replay and one.error == math.inf]
    return [one.where for one in broken if max(one.largest, one.largest_input) > evidence.format.largest]
