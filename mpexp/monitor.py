"""A callback that watches gradients, loss scaling and magnitudes during an ordinary training run."""

import math
import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import keras

from mpexp import backend
from mpexp.backend.probes import MAGNITUDES, Probes
from mpexp.backend.protocol import StepGradients
from mpexp.errors import MpexpError
from mpexp.formats.floats import format_of
from mpexp.keras_support.building import policy_of
from mpexp.keras_support.internals import has_strategy, replaced
from mpexp.keras_support.logs import logged_loss, loss_names
from mpexp.watching.headroom import Headroom, Underflow
from mpexp.watching.incident import FOLDER_NAME, Incident
from mpexp.watching.recorder import IncidentWarning, Recorder, require_writable

__all__ = ["IncidentWarning", "LossScaleWarning", "PrecisionMonitor"]

HOOKS = "_mpexp_hooks"
COUNTS = ("_steps", "_skipped", "_warned", "_latest", "_least")
_READING = threading.Lock()
"""Keras may end several batches at once, each in a thread of its own."""


class LossScaleWarning(RuntimeWarning):
    """The loss scale collapsed."""


class Unread(NamedTuple):
    """What a step, or a group of steps, has left on the device."""

    group: int
    """The number in its epoch of the call of `train_function` that took it."""
    step: int
    gradients: Callable[[], StepGradients]
    magnitudes: Any


class PrecisionMonitor(keras.callbacks.Callback):
    """Adds `grad_norm` (unscaled), `loss_scale` and `skipped_steps` to the logs of each batch and epoch.

    An epoch logs its last step. With `per_weight`, `grad_norm/<where>/<weight name>` is logged too. List the monitor
    before the callbacks that read its logs. It warns once if skipped steps drive the scale under `collapse_below`.

    With `headroom` it logs the least `headroom` in bits (for an epoch, the least of its steps) and the largest share
    of a gradient's `underflow`, and gives a `HeadroomWarning` before a layer overflows. `per_layer` implies it, and
    adds `headroom/<where>` and `underflow/<where>`.

    With `incident_dir`, the first step that goes wrong is saved there for `mpexp.diagnose`, and `incident` is its
    folder. `stop_on_incident` then ends the training.
    """

    def __init__(
        self,
        per_weight: bool = False,
        collapse_below: float = 1.0,
        *,
        headroom: bool = False,
        per_layer: bool = False,
        incident_dir: str | os.PathLike[str] | None = None,
        stop_on_incident: bool = False,
    ) -> None:
        super().__init__()
        if stop_on_incident and incident_dir is None:
            raise MpexpError("stop_on_incident needs a place for the incident. Give incident_dir too.")
        self.per_weight, self.collapse_below = per_weight, collapse_below
        self.headroom, self.per_layer = headroom or per_layer, per_layer
        self.incident_dir = None if incident_dir is None else Path(incident_dir).expanduser()
        self.stop_on_incident = stop_on_incident
        self._recorder: Recorder | None = None
        self._incident_name = ""
        self._looks_away = False
        self.keeps_unsaved = False
        self.unsaved: Incident | None = None
        """A step that `keeps_unsaved` holds for the caller to diagnose.

        It is an incident that the disk refused, or else the latest step in which a value was first not finite.
        """

    @property
    def async_safe(self) -> bool:
        """Lets Keras start the next step while another thread reads this one, if the other callbacks allow that too.

        An incident must be saved before a further step alters the weights, so with those each step is waited for.
        """
        hooks = ("on_batch_end", "on_train_batch_end", "on_test_batch_end", "on_predict_batch_end")
        is_plain = all(getattr(type(self), hook) is getattr(PrecisionMonitor, hook) for hook in hooks)
        return is_plain and self.incident_dir is None

    @property
    def incident(self) -> Path | None:
        """Gives the folder of the incident that the latest `fit` saved, or None if it saved none."""
        return self.incident_dir / self._incident_name if self.incident_dir and self._incident_name else None

    @property
    def trouble(self) -> tuple[str, int | None]:
        """Gives a value that changes at each step that may have done harm."""
        return self._incident_name, self.unsaved.step if self.unsaved else None

    def state(self) -> dict[str, Any]:
        """Gives what the monitor has learnt in this `fit`, as plain values and arrays.

        Its options are not part of that.
        """
        return {
            **{name: vars(self)[name] for name in COUNTS},
            "_incident_name": self._incident_name,
            "headroom": self._headroom.state() if self.headroom else None,
            "recorder": self._recorder and self._recorder.state(),
            "unsaved": self.unsaved and self.unsaved.to_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Call during a `fit`, after its first step."""
        for name in state.keys() & COUNTS:
            setattr(self, name, state[name])
        incident = str(state.get("_incident_name"))
        self._incident_name = incident if FOLDER_NAME.fullmatch(incident) else ""
        self.unsaved = Incident.from_dict(state["unsaved"]) if state.get("unsaved") else None
        if self.headroom and state.get("headroom"):
            self._headroom.restore(state["headroom"])
        if self._recorder and state.get("recorder"):
            self._recorder.restore(state["recorder"], self.incident)

    @contextmanager
    def looking_away(self) -> Iterator[None]:
        """The steps inside count for nothing."""
        self._looks_away = True
        try:
            yield
        finally:
            self._looks_away = False
            self._tap.read()  # It counts the skipped steps since its last reading.

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        model = self._watched = self.model
        framework = backend.active()
        if self.incident_dir:
            require_writable(self.incident_dir)
        # A `fit` that raised never reached `on_train_end`.
        _release(model)
        hooks = model.__dict__[HOOKS] = ExitStack()
        tiny = format_of(policy_of(model).compute_dtype).smallest_normal if self.headroom else None
        self._tap = framework.tap_gradients(model, tiny)
        hooks.callback(self._tap.close)
        if self.headroom:
            self._probes, self._as_array = Probes(model), framework.as_array
            self._headroom = Headroom(self._probes.slots, model.name, self.per_layer)
            self._underflow = Underflow(self.per_layer)
            hooks.enter_context(replaced(model, "train_step", lambda step: framework.probed(model, step, self._probes)))
        self._steps, self._skipped, self._warned, self._recorder, self._incident_name = 0, 0, False, None, ""
        self.unsaved = None
        self._latest: dict[str, float] = {}
        self._least: dict[str, float] = {}
        self._unread: deque[Unread] = deque()
        self._logs_by_group: dict[int, dict[str, float]] = {}
        self._group, self._group_size = 0, model.steps_per_execution

        def make() -> None:
            model.make_train_function(force=True)
            self._tap.attach()

        # Under a strategy, TensorFlow cannot compile a loss scaler into a group of steps.
        if not (self.headroom or self.incident_dir or has_strategy(model)):
            make()
            model.train_function = self._leaving_unread(model.train_function)
            return
        stepper = framework.step_by_step(model, make, self._step)
        if self.incident_dir:
            params = self.params or {}
            planned = params.get("steps") and params["steps"] * params["epochs"]
            self._recorder = Recorder(model, stepper, self.incident_dir, planned)

    def on_train_batch_begin(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        self._group = batch // self._group_size

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        group = batch // self._group_size
        self._read_up_to(group)
        of_the_batch = self._logs_by_group.pop(group, self._latest)
        if logs is not None:
            logs.update(of_the_batch)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._read_up_to(math.inf)  # The data may have run out in the middle of a group.
        self._logs_by_group.clear()
        least, self._least = self._least, {}
        if logs is not None:
            logs.update(self._latest | least)

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        _release(self.model)

    def _leaving_unread(self, train_function: Callable[..., Any]) -> Callable[..., Any]:
        def train(*args: Any) -> Any:
            result = train_function(*args)
            if not self._looks_away:
                self._unread.append(self._taken(None))
            return result

        return train

    def _step(self, batch: Any, run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if self._looks_away:
            logs = run()
            return {name: value for name, value in logs.items() if name != MAGNITUDES}
        recorder = self._recorder
        if recorder:
            recorder.before(self._steps, batch)
        logs = run()
        taken = self._taken(logs.pop(MAGNITUDES, None))
        if recorder:
            self._record(recorder, taken, logs)
        else:
            self._unread.append(taken)
        return logs

    def _taken(self, magnitudes: Any) -> Unread:
        self._steps += 1
        return Unread(self._group, self._steps - 1, self._tap.read_later(), magnitudes)

    def _read_up_to(self, group: float) -> None:
        with _READING:
            while self._unread and self._unread[0].group <= group:
                self._read(self._unread.popleft())

    def _read(self, taken: Unread) -> StepGradients:
        """Waits for the step, and makes its logs the latest."""
        gradients = taken.gradients()
        self._count(gradients)
        if self.headroom:
            bits = self._headroom.add(taken.step, self._as_array(taken.magnitudes))
            self._latest |= bits | self._underflow.logs(gradients, self._tap.weights, self._probes.slots)
            self._least = {name: min(value, self._least.get(name, math.inf)) for name, value in bits.items()}
        self._logs_by_group[taken.group] = self._latest
        return gradients

    def _record(self, recorder: Recorder, taken: Unread, logs: dict[str, Any]) -> None:
        gradients = self._read(taken)
        overall = {name: value for name, value in self._latest.items() if "/" not in name}
        record = {"step": taken.step, "loss": logged_loss(logs) if loss_names(logs) else 0.0, **overall}
        headroom = self._headroom if self.headroom else None
        is_harmful = recorder.after(record, bool(gradients.skipped), self._has_collapsed(gradients), headroom)
        if is_harmful and self.stop_on_incident:
            self._watched.stop_training = True
        if recorder.path:
            self._incident_name = recorder.path.name
        if self.keeps_unsaved:
            self._keep_unsaved(recorder, headroom)

    def _keep_unsaved(self, recorder: Recorder, headroom: Headroom | None) -> None:
        if recorder.has_incident:
            self.unsaved = None if recorder.is_saved else recorder.refused or self.unsaved
        elif headroom and headroom.newly_infinite:
            self.unsaved = recorder.suspect(headroom.newly_infinite)

    def _has_collapsed(self, step: StepGradients) -> bool:
        return bool(step.skipped and step.loss_scale < self.collapse_below)

    def _count(self, step: StepGradients) -> None:
        self._skipped += step.skipped
        self._latest = step_metrics(step, tuple(self._tap.weights) if self.per_weight else (), self._skipped)
        if self._has_collapsed(step) and not self._warned:
            self._warned = True
            warnings.warn(
                f"The loss scale collapsed to {step.loss_scale:g} after {self._skipped} skipped steps: gradients are "
                "not finite at any scale, so the model is not learning from them. mpexp.audit names the layer.",
                LossScaleWarning,
                stacklevel=2,
            )


def step_metrics(step: StepGradients, weight_names: tuple[str, ...], skipped_steps: int) -> dict[str, float]:
    norms = step.norms.tolist()
    return {
        "grad_norm": math.hypot(*norms),
        **{f"grad_norm/{name}": norm for name, norm in zip(weight_names, norms, strict=False)},
        "loss_scale": step.loss_scale,
        "skipped_steps": skipped_steps,
    }


def _release(model: keras.Model) -> None:
    hooks = vars(model).pop(HOOKS, None)
    if hooks:
        hooks.close()
        model.make_train_function(force=True)
