"""Says pins in plain Keras, so that they work without mpexp."""

import math
from collections.abc import Sequence
from dataclasses import replace

from mpexp.errors import raise_if_out_of_memory
from mpexp.evidence import Evidence
from mpexp.formats.closeness import SAME
from mpexp.keras_support import internals
from mpexp.pins import FEW, OUTSIDE_LAYERS
from mpexp.subject.capture import Capture
from mpexp.subject.first_pass import first_pass_of
from mpexp.subject.paired import PairedTrainer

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
    """Gives an edit for each of a few layers that the user creates, or else code to paste that names the `patterns`."""
    readers = internals.input_readers(trainer.reference.model) if "input" in paths else []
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
    light = f", keep_bfloat16={list(passed.policy.keep_bfloat16)!r}" if passed.policy.keep_bfloat16 else ""
    return [
        "# These layers fix their dtype when they are created, so create the model with:",
        f"model = mpexp.build_model(build, {passed.policy.name!r}, keep_float32={pins!r}{light})",
        f"# Or, without mpexp, run {lines}",
        f'# between keras.config.set_dtype_policy("float32") and set_dtype_policy("{passed.policy.keras_name}").',
        "# That keeps in float32 all that is created there.",
    ]


def _code(patterns: Sequence[str], readers: list[str]) -> list[str]:
    layers = dict.fromkeys(pin for pin in (*patterns, *readers) if pin not in OUTSIDE_LAYERS)
    lines = [*KEEP_FLOAT32.splitlines(), "keep_float32(model, [", *(f"    {pin!r}," for pin in layers), "])"]
    if "input" in patterns:
        lines.append("model.autocast = False")
    if "loss" in patterns:
        lines.append(f"# Also {LOSS}.")
    return lines


def _has_the_same_effect(code: list[str], paths: Sequence[str], passed: Evidence, trainer: PairedTrainer) -> bool:
    """Runs the advice itself. It comes too late for a half-precision weight, or a constant made with the layer."""
    others = [pin for pin in passed.policy.keep_float32 if pin == "loss" or pin not in paths]
    try:
        runner = trainer.build_again(replace(passed.policy, keep_float32=tuple(others)))
        exec("\n".join(code), {"model": runner.model})
        runner.load(passed.baseline.initial_state)
        pasted = first_pass_of(Capture(runner, trainer.schedule[0], not passed.is_scan))
    except Exception as error:
        raise_if_out_of_memory(error)
        return False
    return pasted.dtypes == passed.dtypes and math.isclose(pasted.loss, passed.first_loss, rel_tol=SAME)


def _edit(pin: str, evidence: Evidence) -> str:
    layer = next((layer for layer in evidence.dtypes if layer.where == pin), None)
    if layer:
        line = f'{pin}: {layer.kind}(..., name={pin.rpartition("/")[2]!r}, dtype="float32")'
        return line + ("" if layer.leaf else ", and the same dtype for every layer inside it")
    if pin == "loss":
        return f"loss: {LOSS}"
    return (
        'input: create the layers that read it with dtype="float32", '
        "and a subclassed model with super().__init__(autocast=False)"
    )
