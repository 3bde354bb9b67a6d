"""Chooses the form in which pins are printed, and builds the model by following it, for the audit to confirm."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import keras

from mpexp.engine.subject import Written
from mpexp.errors import raise_if_out_of_memory
from mpexp.evidence import Evidence
from mpexp.formats.closeness import SAME
from mpexp.formats.floats import HALF
from mpexp.keras_support import internals
from mpexp.keras_support.building import Builder, pinned_layers
from mpexp.keras_support.loading import file_of
from mpexp.keras_support.paths import layer_paths, pinnable_paths
from mpexp.pins import OUTSIDE_LAYERS, shortest
from mpexp.settings import Policy
from mpexp.subject.capture import Capture
from mpexp.subject.constructor_edits import ConstructorEdits
from mpexp.subject.first_pass import first_pass_of
from mpexp.subject.paired import PairedTrainer
from mpexp.subject.runner import Runner

MOST_EDITS = 6
KEEP_FLOAT32 = """\
# Paste this after each building of the model, before its first step.
from fnmatch import fnmatchcase
def keep_float32(block, pins, prefix=""):
    for layer in block._flatten_layers(include_self=False, recursive=False):
        path, kind = prefix + layer.name, type(layer).__name__
        if kind in pins or any(fnmatchcase(path, pin) for pin in pins):
            for part in layer._flatten_layers():
                part.dtype_policy = "float32"
        keep_float32(layer, pins, path + "/")"""


@dataclass(frozen=True)
class Form:
    """A way to make pins without mpexp."""

    lines: Sequence[str]
    build: Callable[[Builder], keras.Model]


def written_pins(trainer: PairedTrainer, given: Policy, pinned: Evidence) -> Written:
    """Takes the plainest form that gives the same model. `build_model` always does."""
    policy = pinned.policy
    pins = [pin for pin in policy.keep_float32 if pin not in given.keep_float32]
    if not pins:
        return Written(())
    patterns = shortest(pins, pinned.kinds)
    file = file_of(trainer.rehearsal.model)
    unpinned = replace(policy, keep_float32=given.keep_float32)
    # Keras loads a file under the policy that it was saved with, so there is no code of the user's to change.
    for form in () if file else (*_edits(trainer, pins), *_code_to_paste(trainer, pins, patterns)):
        try:
            candidate = trainer.edited_candidate(unpinned, pinned.tensor_float32, form.build)
            if _is_the_same(candidate, pinned, trainer):
                return Written(tuple(form.lines), candidate)
        except Exception as error:
            raise_if_out_of_memory(error)
    return Written(_call_of_build_model(replace(policy, keep_float32=(*given.keep_float32, *patterns)), file))


def _edits(trainer: PairedTrainer, pins: list[str]) -> Iterator[Form]:
    """First only the pinned layers' own constructors, since a block may hand its dtype on, and then all."""
    model = trainer.rehearsal.model
    layers = pinnable_paths(model)
    parts = [layers[pin] for pin in pins if pin in layers]
    if "input" in pins:
        parts += internals.input_readers(model)
    if "loss" in pins:
        parts += keras.tree.flatten(internals.given_losses(model)[0])
    inside = [layer for part in parts if isinstance(part, keras.Layer) for layer in layer_paths(part).values()]
    for chosen in (parts, [*parts, *inside])[: 2 if inside else 1]:
        edits = ConstructorEdits.of(chosen, trainer.rehearsal)
        if edits and len(edits.sites) <= MOST_EDITS:
            yield Form(edits.lines, edits.build)


def _code_to_paste(trainer: PairedTrainer, pins: list[str], patterns: list[str]) -> Iterator[Form]:
    if "loss" in pins:
        return
    model = trainer.rehearsal.model
    readers = set(map(id, internals.input_readers(model))) if "input" in pins else set()
    paths = [path for path, layer in layer_paths(model).items() if id(layer) in readers]
    named = dict.fromkeys(pin for pin in (*patterns, *paths) if pin not in OUTSIDE_LAYERS)
    lines = [*KEEP_FLOAT32.splitlines(), "keep_float32(model, [", *(f"    {pin!r}," for pin in named), "])"]
    lines = lines if named else lines[:1]
    if "input" in pins:
        lines.append("model.autocast = False")

    def build(users_builder: Builder) -> keras.Model:
        built = users_builder()
        exec("\n".join(lines), {"model": built})
        return built

    yield Form(lines, build)


def _call_of_build_model(policy: Policy, file: tuple[str, str | None] | None) -> tuple[str, ...]:
    arguments = [repr(file[0]) if file else "build", repr(policy.name), f"keep_float32={list(policy.keep_float32)!r}"]
    if policy.keep_bfloat16:
        arguments.append(f"keep_bfloat16={list(policy.keep_bfloat16)!r}")
    if policy.loss_scale != "auto":
        arguments.append(f"loss_scale={policy.loss_scale!r}")
    if file and file[1]:
        arguments.append(f"module={file[1]!r}")
    heading = "# Load the model with:" if file else "# Create the model with this, where build is your builder:"
    return heading, f"model = mpexp.build_model({', '.join(arguments)})"


def _is_the_same(candidate: Runner, pinned: Evidence, trainer: PairedTrainer) -> bool:
    """An edit may reach too many layers or too few, and pasted code comes too late for a constant or a weight."""
    pins = pinned.policy.keep_float32
    if any(layer.compute_dtype in HALF for layer in pinned_layers(pins, candidate.model)):
        return False
    if "input" in pins and internals.casts_inputs(candidate.model):
        return False
    candidate.load(pinned.baseline.initial_state)
    first = first_pass_of(Capture(candidate, trainer.schedule[0], not pinned.is_scan))
    is_same_loss = math.isclose(first.loss, pinned.first_loss, rel_tol=SAME)
    # A model that draws unseeded numbers differs even from itself.
    is_random = not is_same_loss and first.loss != Capture(candidate, trainer.schedule[0], not pinned.is_scan).loss
    return first.dtypes == pinned.dtypes and (is_same_loss or (is_random and math.isfinite(first.loss)))
