"""Says what is no pin: a change of policy, or what to do where no repair was confirmed."""

from collections.abc import Sequence

from mpexp.diagnosis.blame import CRASH, DTYPE_MISMATCH
from mpexp.diagnosis.in_updates import is_of_update
from mpexp.diagnosis.search import Found, listed
from mpexp.engine.observers.coarse import OUTLIER
from mpexp.engine.observers.scaling import LOSS_SCALING, SKIPPED_STEP
from mpexp.observations import NO_CAUSE
from mpexp.report import Culprit
from mpexp.settings import Policy

REMEDIES = {
    SKIPPED_STEP: (
        "Let a step whose gradients are not finite leave no trace: update your own state only where they are finite, "
        "and do not count on the first step being applied."
    ),
    LOSS_SCALING: (
        "Differentiate self.optimizer.scale_loss(loss), once and with every penalty in it, and pass those gradients to "
        "self.optimizer unchanged. To clip them, set clipnorm or global_clipnorm on the optimizer."
    ),
    DTYPE_MISMATCH: "Give that operation one dtype which it takes, by casting its operands.",
    CRASH: "The error's own text says what it needs.",
    OUTLIER: "Leave the layer out of the format, or scale its outlying values down.",
    NO_CAUSE: "No cause was found, so no change is advised.",
}
IN_FLOAT32 = "Cast the operands to float32 before that operation, and cast back only its final result."


def of_unquantized(patterns: Sequence[str], policy: Policy) -> list[str]:
    call = f'quantize("{policy.lowest_dtype}")'
    return [f"# Do not call {call} on {pattern}, so that it stays in {policy.compute_dtype}." for pattern in patterns]


def without_a_trade(policy: Policy, is_cut_short: bool) -> str:
    if is_cut_short:
        return "No point that holds the margin was confirmed by then. Give the search more time."
    return f"The margin holds only once no layer is left in {policy.name}. Try a finer format, or widen the margin."


def override_of(before: Policy, after: Policy) -> str | None:
    if before.name != after.name:
        return f"policy={after.name}"
    return f"policy.loss_scale={after.loss_scale}" if before.loss_scale != after.loss_scale else None


def of_policy(before: Policy, after: Policy) -> list[str]:
    if before.precision.quantization and before.name != after.name:
        return [f"# No layer is left in {before.lowest_dtype}, so use {after.name}."]
    if before.name != after.name:
        return [f'Keep the weights in float32: keras.config.set_dtype_policy("{after.name}")']
    if before.loss_scale != after.loss_scale:
        return ["Scale the loss dynamically: model.compile(keras.optimizers.LossScaleOptimizer(optimizer), ...)"]
    return []


def without_a_repair(
    policy: Policy, found: Found, culprits: Sequence[Culprit], changes: Sequence[Policy], fails_in_float32: bool
) -> list[str]:
    """Says what the search learnt, and then what to change for each culprit."""
    pins, lines = listed(found.wide), []
    if fails_in_float32:
        lines.append("The audit also fails with every layer pinned.")
    elif found.diagnosis.harmless:
        lines.append(f"The fewest pins that were found, {pins}, leave none of the work in {policy.lowest_dtype}.")
    elif pins:
        lines.append(f"With {pins} in float32 the audit still fails.")
    for culprit in culprits:
        if changes and is_of_update(culprit) and not culprit.source:
            override = override_of(policy, changes[0])
            rest = f"That alone does not pass the audit. To see what remains, rerun with: {override}"
            lines += [*of_policy(policy, changes[0]), rest]
        else:
            remedy = culprit.remedy or REMEDIES.get(culprit.cause, IN_FLOAT32)
            lines.append(
                f"{culprit.where} ({culprit.source}): {remedy}" if culprit.source else f"{culprit.where}: {remedy}"
            )
    return list(dict.fromkeys(lines))
