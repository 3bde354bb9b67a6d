"""Says a repair in plain Keras, so that it works without mpexp."""

import math
from collections.abc import Sequence
from dataclasses import replace

from mpexp.diagnosis.blame import DTYPE_MISMATCH, LOSS_SCALING, SKIPPED_STEP
from mpexp.errors import tolerated
from mpexp.evidence import Evidence
from mpexp.keras_support import internals
from mpexp.pins import FEW, OUTSIDE_LAYERS
from mpexp.replay.capture import Capture, with_dtypes
from mpexp.replay.pair import SAME
from mpexp.report import Culprit
from mpexp.settings import Policy
from mpexp.training.paired import PairedTrainer

NO_PINS = "No set of pins short of the whole model passes the audit."
LOSS = 'create the loss with dtype="float32"'
KEEP_FLOAT32 = """\
# Paste this after each building or loading of the model, before its first step.
from fnmatch import fnmatchcase
def keep_float32(block, pins, prefix=""):
    for layer in block._flatten_layers(include_self=False, recursive=False):
        path, kind = prefix + layer.name, type(layer).__name__
        if kind in pins or any(fnmatchcase(path, pin) for pin in pins):
            for part in layer._flatten_layers():
                part.dtype_policy = "float32"
        keep_float32(layer, pins, path + "/")"""


def advise_pins(paths: Sequence[str], patterns: Sequence[str], passed: Evidence, trainer: PairedTrainer) -> list[str]:
    """An edit for each of a few layers that the user creates. Otherwise code to paste, which names the `patterns`."""
    readers = internals.input_readers(trainer.reference.model) * ("input" in paths)
    readers = [path for path, layer in trainer.reference.layers.items() if any(layer is one for one in readers)]
    origins = {path: trainer.origin(path) for path in (*paths, *readers) if path not in OUTSIDE_LAYERS}
    editable = all(origin.direct for origin in origins.values())
    if not (editable and len(paths) <= FEW):
        code = _code(patterns, readers)
        if _has_the_same_effect(code, paths, passed, trainer):
            return code
    if editable:
        return [_edit(path, passed) for path in paths]
    lines = ", ".join(dict.fromkeys(origin.line or "the builder" for origin in origins.values()))
    pins = [pin for pin in passed.policy.keep_float32 if pin not in paths] + list(patterns)
    light = f", keep_bfloat16={list(passed.policy.keep_bfloat16)!r}" * bool(passed.policy.keep_bfloat16)
    return [
        "# These layers fix their dtype when they are created, so create the model with:",
        f"model = mpexp.build_model(build, {passed.policy.name!r}, keep_float32={pins!r}{light})",
        f"# Or, without mpexp, run {lines}",
        f'# between keras.config.set_dtype_policy("float32") and set_dtype_policy("{passed.policy.keras_name}").',
        "# That keeps in float32 all that is created there.",
    ]


def advise_bfloat16(patterns: Sequence[str]) -> list[str]:
    return [f'# Do not call quantize("float8") on {pattern}, so that it stays in bfloat16.' for pattern in patterns]


def _code(patterns: Sequence[str], readers: list[str]) -> list[str]:
    layers = dict.fromkeys(pin for pin in (*patterns, *readers) if pin not in OUTSIDE_LAYERS)
    lines = [*KEEP_FLOAT32.splitlines(), "keep_float32(model, [", *(f"    {pin!r}," for pin in layers), "])"]
    return lines + ["model.autocast = False"] * ("input" in patterns) + [f"# Also {LOSS}."] * ("loss" in patterns)


def _has_the_same_effect(code: list[str], paths: Sequence[str], passed: Evidence, trainer: PairedTrainer) -> bool:
    """Runs the advice itself. It comes too late for a half-precision weight, or a constant made with the layer."""
    others = [pin for pin in passed.policy.keep_float32 if pin == "loss" or pin not in paths]
    with tolerated():
        runner = trainer.build_again(replace(passed.policy, keep_float32=tuple(others)))
        exec("\n".join(code), {"model": runner.model})
        runner.load(passed.baseline.initial_state)
        pasted = with_dtypes(passed, Capture(runner, trainer.schedule[0], not passed.is_scan))
        return pasted.dtypes == passed.dtypes and math.isclose(pasted.first_loss, passed.first_loss, rel_tol=SAME)
    return False


def _edit(pin: str, evidence: Evidence) -> str:
    if layer := next((layer for layer in evidence.dtypes if layer.where == pin), None):
        line = f'{pin}: {layer.kind}(..., name={pin.rpartition("/")[2]!r}, dtype="float32")'
        return line + ("" if layer.leaf else ", and the same dtype for every layer inside it")
    if pin == "loss":
        return f"loss: {LOSS}"
    return (
        'input: create the layers that read it with dtype="float32", '
        "and a subclassed model with super().__init__(autocast=False)"
    )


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
