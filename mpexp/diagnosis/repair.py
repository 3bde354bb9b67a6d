"""Finds the fewest pins, or the one change of policy, with which the audit passes, and says it in plain Keras."""

from collections.abc import Sequence
from dataclasses import replace

from mpexp.checks.layers import count_in_precision
from mpexp.diagnosis.blame import DTYPE_MISMATCH, LOSS_SCALING, SKIPPED_STEP
from mpexp.diagnosis.halving import Attempt, Diagnosis, pinned, shortest_cure
from mpexp.evidence import Evidence
from mpexp.report import Culprit, Repair
from mpexp.settings import Policy

MOST_ROUNDS = 16
NO_PINS = "No set of pins short of the whole model passes the audit."


def find_repair(failed: Diagnosis, attempt: Attempt) -> Repair | None:
    if not failed.culprits and not failed.cure:
        return None
    if failed.culprits and _is_of_update(failed.culprits[0]):
        return _change_policy(failed, attempt)
    policy = failed.evidence.policy
    pins, needed, diagnosis = _pin_culprits(failed, attempt)
    if not diagnosis.harmless and (pins := list(failed.cure or shortest_cure(failed.evidence, attempt))):
        needed, diagnosis = set(), attempt(pinned(policy, pins))
    if diagnosis.harmless:
        for pin in [pin for pin in pins[:-1] if pin not in needed]:
            fewer = [other for other in pins if other != pin]
            if (without := attempt(pinned(policy, fewer))).harmless:
                pins, diagnosis = fewer, without
        if count_in_precision(diagnosis.evidence)[0]:
            kept = diagnosis.evidence.policy.keep_float32
            advice = _advise_pins(pins, diagnosis.evidence)
            return Repair(kept, True, _half_share(diagnosis), _pins_override(kept), advice)
    return Repair((), False, advice=_advise_without_pins(failed.culprits[0] if failed.culprits else None))


def _is_of_update(culprit: Culprit) -> bool:
    return culprit.where == "optimizer" or culprit.cause in (LOSS_SCALING, SKIPPED_STEP)


def _pin_culprits(failed: Diagnosis, attempt: Attempt) -> tuple[list[str], set[str], Diagnosis]:
    """Pins culprit after culprit. Gives the pins, those known to be needed, and the last diagnosis."""
    policy, diagnosis = failed.evidence.policy, failed
    pins: list[str] = []
    needed: set[str] = set()
    for _ in range(0 if failed.cure else MOST_ROUNDS):
        if diagnosis.harmless or not (more := _next_pins(diagnosis, [*policy.keep_float32, *pins], failed.evidence)):
            break
        if diagnosis is failed and len(more) > 1:
            needed = set(more)  # Each of these fails when replayed alone, so none can be dropped.
        pins = [pin for pin in pins if not _covered(pin, more)] + more
        diagnosis = attempt(pinned(policy, pins))
    return pins, needed, diagnosis


def _change_policy(failed: Diagnosis, attempt: Attempt) -> Repair:
    policy, run, culprit = failed.evidence.policy, failed.evidence.candidate, failed.culprits[0]
    options = []
    if culprit.cause == LOSS_SCALING and run is not None and not run.dynamic_scale:
        options.append((replace(policy, loss_scale="dynamic"), "policy.loss_scale=dynamic"))
    if policy.variable_dtype != "float32":
        options.append((replace(policy, name=f"mixed_{policy.name}"), f"policy=mixed_{policy.name}"))
    for changed, override in options:
        if (diagnosis := attempt(changed)).passed:
            return Repair(policy.keep_float32, True, _half_share(diagnosis), override, _advise_policy(policy, changed))
    if options and not culprit.source:
        changed, override = options[0]
        rest = f"That alone does not pass the audit. To see what remains, rerun with: {override}"
        return Repair((), False, advice=(*_advise_policy(policy, changed), rest))
    return Repair((), False, advice=_advise_without_pins(culprit))


def _next_pins(diagnosis: Diagnosis, pins: list[str], first: Evidence) -> list[str]:
    """The culprits. Once those are pinned, the nearest stage that can still round the first one's values."""
    if not diagnosis.culprits or _is_of_update(diagnosis.culprits[0]):
        return []
    known = diagnosis.evidence if diagnosis.evidence.replays else first
    layers = {layer.where: layer for layer in diagnosis.evidence.dtypes}

    def is_open(where: str) -> bool:
        if where in pins or _covered(where, pins):
            return False
        if where in ("input", "loss"):
            return True
        # A crash while building leaves no dtypes, so its path has to be trusted.
        return layers[where].compute != "float32" if where in layers else where in known.paths

    if fresh := [culprit.where for culprit in diagnosis.culprits if is_open(culprit.where)]:
        return [where for where in fresh if not _covered(where, fresh)]
    where = diagnosis.culprits[0].where
    return [option for option in _neighbours(where, known) if is_open(option)][:1]


def _neighbours(where: str, evidence: Evidence) -> list[str]:
    """Outwards from a stage: what feeds it, the blocks around it, and so on back to the input."""
    sources = {replay.where: replay.sources for replay in evidence.replays}
    order, queue = [], [where]
    while queue:
        if (stage := queue.pop(0)) not in order:
            order.append(stage)
            queue += [*sources.get(stage, ()), *filter(None, [stage.rpartition("/")[0]])]
    # Code outside the layers computes in the dtype of whatever they return. Halving finds which of them matters.
    return [*order[1:], "input"] if where in (*evidence.paths, "input", "loss") else []


def _covered(where: str, pins: list[str]) -> bool:
    return any(where.startswith(f"{pin}/") for pin in pins)


def _half_share(diagnosis: Diagnosis) -> float:
    running, total = count_in_precision(diagnosis.evidence)
    return running / total


def _pins_override(pins: Sequence[str]) -> str:
    """Quoted for Hydra, not yet for a shell."""
    quoted = (pin.replace("'", "\\'") for pin in pins)
    return "policy.keep_float32=[" + ",".join(f"'{pin}'" for pin in quoted) + "]"


def _advise_pins(pins: Sequence[str], evidence: Evidence) -> tuple[str, ...]:
    layers = {layer.where: layer for layer in evidence.dtypes}
    lines = []
    for pin in pins:
        if pin in layers:
            layer = layers[pin]
            line = f'{pin}: {layer.kind}(..., name={pin.rpartition("/")[2]!r}, dtype="float32")'
            lines.append(line + ("" if layer.leaf else ", and the same dtype for every layer inside it"))
        elif pin == "loss":
            lines.append('loss: create the loss with dtype="float32"')
        else:
            lines.append(
                'input: create the layers that read it with dtype="float32", '
                "and a subclassed model with super().__init__(autocast=False)"
            )
    return tuple(lines)


def _advise_policy(before: Policy, after: Policy) -> tuple[str, ...]:
    if before.name != after.name:
        return (f'Keep the weights in float32: keras.config.set_dtype_policy("{after.name}")',)
    return ("Scale the loss dynamically: model.compile(keras.optimizers.LossScaleOptimizer(optimizer), ...)",)


def _advise_without_pins(culprit: Culprit | None) -> tuple[str, ...]:
    if culprit is None:
        return (NO_PINS,)
    place = f" ({culprit.source})" if culprit.source else ""
    if culprit.cause == SKIPPED_STEP:
        return (
            f"In train_step{place}, let a step whose gradients are not finite leave no trace: guard each update of "
            "your own state with ops.where, and do not count on the first step being applied.",
        )
    if culprit.cause == LOSS_SCALING:
        return (
            f"In train_step{place}, differentiate self.optimizer.scale_loss(loss), once and with every penalty in it, "
            "and pass those gradients to self.optimizer unchanged. To clip them, set "
            "clipnorm or global_clipnorm on the optimizer.",
        )
    change = (
        'compute in float32: ops.cast(x, "float32") before the step that fails, and ops.cast(y, self.compute_dtype) '
        "once the values are back in range."
    )
    if culprit.cause == DTYPE_MISMATCH:
        change = "give both operands one dtype: ops.cast(constant, x.dtype)."
    return (
        NO_PINS,
        f"Change {culprit.source or culprit.where} to {change}",
    )
