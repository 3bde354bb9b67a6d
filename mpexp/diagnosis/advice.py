"""A repair as plain Keras, so that nobody needs mpexp in production."""

from collections.abc import Sequence

from mpexp.diagnosis.blame import DTYPE_MISMATCH
from mpexp.diagnosis.update_blame import LOSS_SCALING
from mpexp.evidence import Evidence
from mpexp.report import Culprit
from mpexp.settings import Policy


def pins_override(pins: Sequence[str]) -> str:
    """Quoted for Hydra, not yet for a shell."""
    quoted = (pin.replace("'", "\\'") for pin in pins)
    return "policy.keep_float32=[" + ",".join(f"'{pin}'" for pin in quoted) + "]"


def advise_pins(pins: Sequence[str], evidence: Evidence) -> tuple[str, ...]:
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


def advise_policy(before: Policy, after: Policy) -> tuple[str, ...]:
    if before.name != after.name:
        return (f'Keep the weights in float32: keras.config.set_dtype_policy("{after.name}")',)
    return ("Scale the loss dynamically: model.compile(keras.optimizers.LossScaleOptimizer(optimizer), ...)",)


def advise_without_pins(culprit: Culprit) -> tuple[str, ...]:
    if culprit.cause == LOSS_SCALING:
        place = f" ({culprit.source})" if culprit.source else ""
        return (
            f"In train_step{place}, differentiate self.optimizer.scale_loss(loss), once, and pass those gradients to "
            "self.optimizer unchanged. To clip them, set clipnorm or global_clipnorm on the optimizer.",
        )
    change = (
        'compute in float32: ops.cast(x, "float32") before the step that fails, and ops.cast(y, self.compute_dtype) '
        "once the values are back in range."
    )
    if culprit.cause == DTYPE_MISMATCH:
        change = "give both operands one dtype: ops.cast(constant, x.dtype)."
    return (
        "No set of pins short of the whole model passes the audit.",
        f"Change {culprit.source or culprit.where} to {change}",
    )
