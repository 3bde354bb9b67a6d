"""Holds on to what a step starts from, and saves it if the step goes wrong."""

import os
import shutil
import warnings
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from mpexp import backend
from mpexp.backend.gradients import is_dynamic, optimizers_of, slots_of
from mpexp.backend.probes import Probe
from mpexp.backend.protocol import Copy, Stepper
from mpexp.errors import MpexpError
from mpexp.formats.finiteness import breaks_loss, breaks_update
from mpexp.formats.floats import HALF
from mpexp.keras_support import internals
from mpexp.keras_support.building import execution_of, policy_of
from mpexp.keras_support.paths import layer_paths, recurrent_paths, variable_paths
from mpexp.watching.headroom import Headroom, subject_of
from mpexp.watching.incident import COLLAPSE, NON_FINITE_GRADIENT, NON_FINITE_LOSS, OVERFLOW, SUSPECT, Incident

HISTORY = 500
"""The steps whose logs are kept."""
FINAL = (NON_FINITE_LOSS, NON_FINITE_GRADIENT)
"""A run may live with the other reasons, so one of these takes their place later."""
SEVERITY = ("", OVERFLOW, COLLAPSE, *FINAL)
ONE_REPLICA = (
    "Under tf.distribute, Keras's loss scaler misses an overflow that only some devices have. Train under "
    "mixed_bfloat16, on JAX, or with mpexp's task=train and train.distribute=true."
)
SETTLING = 2
"""A training takes this many steps to settle, since the first may create weights and an optimizer's variables."""


class IncidentWarning(RuntimeWarning):
    """A step went wrong."""


class Start(NamedTuple):
    step: int
    batch: Any
    variables: list[keras.Variable]
    values: Copy


class Recorder:
    def __init__(self, model: keras.Model, stepper: Stepper, folder: Path, planned_steps: int | None) -> None:
        self._model, self._stepper, self._folder, self._planned = model, stepper, folder, planned_steps
        self._history: deque[dict[str, float]] = deque(maxlen=HISTORY)
        self._starts: deque[Start] = deque()
        self._reason = ""
        self._steps_seen = 0
        self.path: Path | None = None
        self.is_saved = False
        """Whether `path` holds the latest incident."""
        self.refused: Incident | None = None
        """The latest incident, if the disk refused it."""

    @property
    def has_incident(self) -> bool:
        return bool(self._reason)

    def state(self) -> dict[str, Any]:
        return {"history": list(self._history), "reason": self._reason, "is_saved": self.is_saved}

    def restore(self, state: dict[str, Any], path: Path | None) -> None:
        self._history.extend(state["history"])
        self._reason, self.is_saved, self.path = state["reason"], state["is_saved"], path

    def before(self, step: int, batch: Any) -> None:
        if self._reason in FINAL:
            return
        self._steps_seen += 1
        if self._steps_seen <= SETTLING:
            self._kept = _at_risk(self._model)
            self._copy = self._stepper.copier(self._kept)
            # An update in half precision can spoil the weights, which only the next step shows.
            self._depth = 2 if any(weight.dtype in HALF for weight in self._model.trainable_weights) else 1
        while len(self._starts) >= self._depth:
            self._starts.popleft()
        self._starts.append(Start(step, batch, self._kept, self._copy()))

    def after(self, logs: dict[str, float], skipped: bool, collapsed: bool, headroom: Headroom | None) -> bool:
        """Returns whether the step is an incident that harms the training."""
        self._history.append(logs)
        overflowed = headroom.overflowed if headroom else None
        if breaks_loss(logs["loss"]):
            reason = NON_FINITE_LOSS
        elif breaks_update(logs["grad_norm"], skipped):
            reason = NON_FINITE_GRADIENT
        elif collapsed:
            reason = COLLAPSE
        else:
            reason = OVERFLOW if headroom and overflowed and overflowed.where in headroom.warned else ""
        if self._reason in FINAL or SEVERITY.index(reason) <= SEVERITY.index(self._reason):
            return False
        self._reason, incident, earlier = reason, self._incident(reason, overflowed), self.path
        self._starts.clear()
        try:
            self.path = incident.save(self._folder)
            self.is_saved, self.refused = True, None
            outcome = f"It is saved in {self.path}, and mpexp.diagnose or task=diagnose names the cause."
            if earlier:
                shutil.rmtree(earlier, ignore_errors=True)
        except OSError as error:  # A full disk must not end the run.
            self.is_saved, self.refused = False, incident
            outcome = f"It could not be saved in {self._folder}: {error}."
        if reason == NON_FINITE_GRADIENT and is_dynamic(self._model.optimizer) and internals.has_strategy(self._model):
            outcome += f" {ONE_REPLICA}"
        warnings.warn(f"Step {logs['step']:,} has a {reason}. {outcome}", IncidentWarning, stacklevel=2)
        return reason != OVERFLOW

    def suspect(self, probe: Probe) -> Incident:
        """Gives the latest step as a suspect incident, without saving it."""
        return self._incident(SUSPECT, probe)

    def _incident(self, reason: str, overflowed: Probe | None) -> Incident:
        model, stepper = self._model, self._stepper
        variables, slots, unseeded = _variables(model)
        every = [*variables.values(), *(slot for group in slots for slot in group), *unseeded]
        for start in reversed(self._starts):
            values = {id(one): value for one, value in zip(start.variables, start.values(), strict=True)}
            if all(np.isfinite(values.get(id(weight), 0)).all() for weight in model.trainable_weights):
                break
        for one in (one for one in every if id(one) not in values):
            copy = stepper.copier([one])()
            (value,) = copy()
            values[id(one)] = None if np.isnan(value).any() else value
        batch = keras.tree.map_structure(self._storable, start.batch, none_is_leaf=False)
        return Incident(
            step=start.step,
            reason=reason,
            policy=policy_of(model),
            execution=execution_of(model),
            loss_scale=next(logs["loss_scale"] for logs in reversed(self._history) if logs["step"] <= start.step),
            planned_steps=self._planned,
            versions=backend.versions(),
            layers=list(layer_paths(model)),
            overflowed=overflowed and {"where": overflowed.where, "what": subject_of(overflowed)},
            history=list(self._history),
            batch=batch,
            bare=not isinstance(batch, tuple | list),
            variables={name: values[id(variable)] for name, variable in variables.items()},
            optimizers=[[values[id(slot)] for slot in group] for group in slots],
            unseeded=values[id(unseeded[0])] if unseeded else None,
        )

    def _storable(self, part: Any) -> np.ndarray | None:
        """Text comes as objects, which only a pickle could store."""
        array = self._stepper.to_array(part)
        return np.array(array.tolist()) if array is not None and array.dtype == object else array


def require_writable(folder: Path) -> None:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise MpexpError(f"incident_dir={folder} cannot be written, since {existing} is no writable folder. Change it.")


def _variables(
    model: keras.Model,
) -> tuple[dict[str, keras.Variable], list[list[keras.Variable]], list[keras.Variable]]:
    """Gives the variables of the model, those of each optimizer, and that of the global random stream."""
    slots = list(map(slots_of, optimizers_of(model)))
    unseeded = internals.unseeded_generator()
    return variable_paths(model) | recurrent_paths(model), slots, [unseeded.state] if unseeded else []


def _at_risk(model: keras.Model) -> list[keras.Variable]:
    """Gives what a bad step may alter. With Keras's own step, a loss scaler shields the weights and the optimizer."""
    _, slots, unseeded = _variables(model)
    state = [*internals.changing_state(model), *unseeded]
    # Under a strategy the scaler may look at the first replica alone.
    shielded = is_dynamic(model.optimizer) and not (
        internals.overrides(model, "train_step") or internals.has_strategy(model)
    )
    if shielded and not any(weight.dtype in HALF for weight in model.trainable_weights):
        return state
    return [*state, *model.trainable_weights, *(slot for group in slots for slot in group)]
