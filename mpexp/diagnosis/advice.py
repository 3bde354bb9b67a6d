"""Says a repair that is no pin in plain Keras."""

from collections.abc import Sequence

from mpexp.diagnosis.blame import DTYPE_MISMATCH
from mpexp.engine.observers.scaling import LOSS_SCALING, SKIPPED_STEP
from mpexp.report import Culprit
from mpexp.settings import Policy

NO_PINS = "No set of pins short of the whole model passes the audit."


def advise_unquantized(patterns: Sequence[str], policy: Policy) -> list[str]:
    call = f'quantize("{policy.lowest_dtype}")'
    return [f"# Do not call {call} on {pattern}, so that it stays in {policy.compute_dtype}." for pattern in patterns]


def advise_policy(before: Policy, after: Policy) -> tuple[str, ...]:
    if before.name != after.name:
        return (f'Keep the weights in float32: keras.config.set_dtype_policy("{after.name}")',)
    return ("Scale the loss dynamically: model.compile(keras.optimizers.LossScaleOptimizer(optimizer), ...)",)


def advise_without_pins(culprit: Culprit | None) -> tuple[str, ...]:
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
