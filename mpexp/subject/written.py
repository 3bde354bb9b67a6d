"""Chooses the form in which pins are printed, and builds the model by following it, for the audit to confirm."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import keras

from mpexp.engine.subject import Written
from mpexp.errors import tolerated
from mpexp.evidence import Evidence
from mpexp.formats.closeness import SAME
from mpexp.formats.floats import HALF
from mpexp.keras_support import integers, internals
from mpexp.keras_support.building import Builder, pinned_layers
from mpexp.keras_support.loading import source_of
from mpexp.keras_support.paths import data_layers, layer_paths, pinnable_paths
from mpexp.parts.edits import Edit, Patch, inserting
from mpexp.pins import OUTSIDE_LAYERS, named_by, shortest
from mpexp.script.programs import Program, ScriptProgram
from mpexp.settings import Policy
from mpexp.subject.capture import Capture
from mpexp.subject.constructor_edits import ConstructorEdits
from mpexp.subject.first_pass import first_pass_of
from mpexp.subject.paired import PairedTrainer
from mpexp.subject.quantize_calls import calls_of_quantize
from mpexp.subject.runner import Runner

MOST_EDITS = 6
BEYOND_THE_MODEL = ("loss", "data")
"""Code that is given the finished model cannot make these pins."""
PASTED = "# Paste this after each building of the model, before its first step."
INSERTED = "# This keeps in float32 what half precision would harm."
KEEP_FLOAT32 = """\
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
    patch: Patch | None = None


def written_pins(trainer: PairedTrainer, given: Policy, pinned: Evidence) -> Written:
    """Takes the plainest form that gives the same model. `build_model` always does."""
    policy, source = pinned.policy, source_of(trainer.rehearsal.model)
    pins = [pin for pin in policy.keep_float32 if pin not in given.keep_float32]
    # A patch makes every pin, and the other forms only the further ones.
    tried = ((form, ()) for form in _patches(trainer, pinned))
    # Keras loads a file under the policy that it was saved with, so there is no code of the user's to change.
    if pins and policy.precision.is_for_serving:
        tried = (
            (Form(lines, partial(_quantizing, lines)), ()) for lines in calls_of_quantize(trainer.reference, pinned)
        )
    elif pins and not source and not policy.recipe and not isinstance(trainer.program, ScriptProgram):
        tried = chain(tried, ((form, given.keep_float32) for form in _without_a_patch(trainer, pins, pinned)))  # type: ignore[assignment]
    for form, kept in tried:
        with tolerated():
            candidate = trainer.edited_candidate(replace(policy, keep_float32=kept), pinned.tensor_float32, form.build)
            if _is_the_same(candidate, pinned, trainer):
                return Written(tuple(form.lines), candidate, form.patch)
    # Only mpexp runs a recipe, so only `build_model` can leave a layer out of it.
    light = [pin for pin in policy.keep_bfloat16 if pin not in given.keep_bfloat16] if policy.recipe else []
    if not pins and not light:
        return Written(())
    patterns = shortest(pins, pinned.kinds)
    if isinstance(trainer.program, ScriptProgram):
        told = f"# No patch was found that gives the same model. Keep {', '.join(patterns)} in float32."
        return Written((told,) if pins else ())
    policy = replace(policy, keep_float32=(*given.keep_float32, *patterns))
    if light:
        policy = replace(policy, keep_bfloat16=(*given.keep_bfloat16, *shortest(light, pinned.kinds)))
    return Written(_call_of_build_model(policy, source))


def _quantizing(lines: Sequence[str], users_builder: Builder) -> keras.Model:
    """The lines take the place of the builder's own call of `quantize`, if it has one."""
    model = users_builder()
    integers.forget_postponed(model)
    exec("\n".join(lines), {"model": model})
    return model


def _patches(trainer: PairedTrainer, pinned: Evidence) -> Iterator[Form]:
    """Each switches the policy on and makes the pins. Quantizing and a loss scale take more than that."""
    program, policy = trainer.program, pinned.policy
    if program is None or policy.precision.quantization or policy.loss_scale != "auto":
        return
    switch = program.switch_to(policy.name)
    for edits in _pinning_edits(trainer, program, list(policy.keep_float32), pinned):
        known = [edit for edit in (*switch, *edits) if edit]
        patch = Patch.of(known) if known and len(known) == len(switch) + len(edits) else None
        if patch:
            yield Form(patch.changes(), partial(_build_patched, program, patch), patch)


def _build_patched(program: Program, patch: Patch, users_builder: Builder) -> keras.Model:
    with program.patched(patch):
        return users_builder()


def _pinning_edits(
    trainer: PairedTrainer, program: Program, pins: list[str], pinned: Evidence
) -> Iterator[Sequence[Edit | None]]:
    """A few edited constructors come first, then inserted lines, and then any number of constructors."""
    if not pins:
        yield []
        return
    ways = list(_constructor_edits(trainer, pins))
    yield from (way.edits for way in ways if len(way.sites) <= MOST_EDITS)
    finished = program.finished_model()
    in_model = [pin for pin in pins if pin not in BEYOND_THE_MODEL]
    if finished and in_model:
        beyond = next(_constructor_edits(trainer, [pin for pin in pins if pin in BEYOND_THE_MODEL]), None)
        lines = _pinning_code(trainer, in_model, pinned, finished[1])
        yield [inserting(finished[0], [INSERTED, *lines]), *(beyond.edits if beyond else ())]
    yield from (way.edits for way in ways if len(way.sites) > MOST_EDITS)


def _without_a_patch(trainer: PairedTrainer, pins: list[str], pinned: Evidence) -> Iterator[Form]:
    for way in _constructor_edits(trainer, pins):
        patch = Patch.of(way.edits)
        if patch and len(way.sites) <= MOST_EDITS:
            yield Form(patch.changes(), way.build)
    if "loss" in pins:
        return
    lines = [PASTED, *_pinning_code(trainer, pins, pinned, "model")]

    def build(users_builder: Builder) -> keras.Model:
        built = users_builder()
        exec("\n".join(lines), {"model": built})
        return built

    yield Form(lines, build)


def _constructor_edits(trainer: PairedTrainer, pins: list[str]) -> Iterator[ConstructorEdits]:
    """First only the pinned layers' own constructors, since a block may hand its dtype on, and then all."""
    model = trainer.rehearsal.model
    layers = pinnable_paths(model)
    kinds = {path: type(layer).__name__ for path, layer in layers.items()}
    parts = [layers[path] for pin in pins for path in named_by(pin, kinds)]
    if "input" in pins:
        parts += internals.input_readers(model)
    if "loss" in pins:
        parts += keras.tree.flatten(internals.given_losses(model)[0])
    if "data" in pins:
        parts += data_layers(model)
    inside = [layer for part in parts if isinstance(part, keras.Layer) for layer in layer_paths(part).values()]
    for chosen in (parts, [*parts, *inside])[: 2 if inside else 1]:
        yield from filter(None, [ConstructorEdits.of(chosen, trainer.rehearsal)])


def _pinning_code(trainer: PairedTrainer, pins: list[str], pinned: Evidence, name: str) -> list[str]:
    """`name` is the expression for the finished model."""
    model = trainer.rehearsal.model
    readers = set(map(id, internals.input_readers(model))) if "input" in pins else set()
    paths = [path for path, layer in layer_paths(model).items() if id(layer) in readers]
    named = dict.fromkeys(pin for pin in (*shortest(pins, pinned.kinds), *paths) if pin not in OUTSIDE_LAYERS)
    call = [f"keep_float32({name}, [", *(f"    {pin!r}," for pin in named), "])"]
    lines = [*KEEP_FLOAT32.splitlines(), *call] if named else []
    return [*lines, f"{name}.autocast = False"] if "input" in pins else lines


def _call_of_build_model(policy: Policy, file: tuple[str, str | None] | None) -> tuple[str, ...]:
    arguments = [file[0] if file else "build", repr(policy.source)]
    if policy.keep_float32:
        arguments.append(f"keep_float32={list(policy.keep_float32)!r}")
    if policy.keep_bfloat16:
        arguments.append(f"keep_bfloat16={list(policy.keep_bfloat16)!r}")
    if policy.loss_scale != "auto":
        arguments.append(f"loss_scale={policy.loss_scale!r}")
    if file and file[1]:
        arguments.append(f"module={file[1]!r}")
    heading = (
        "# Get the model under the policy with:"
        if file
        else "# Create the model with this, where build is your builder:"
    )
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
