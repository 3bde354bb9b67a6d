"""Builds the float32 reference and its candidates, and trains them from the same weights on the same batches."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np

from mpexp import backend
from mpexp.backend import Device
from mpexp.backend.gradients import optimizers_of
from mpexp.data.dataset import Dataset
from mpexp.errors import ModelError, raise_if_out_of_memory
from mpexp.evidence import Run, State
from mpexp.keras_support import internals
from mpexp.keras_support.building import Builder, Construction, Origin
from mpexp.keras_support.logs import logged_loss
from mpexp.keras_support.paths import layer_paths
from mpexp.monitor import PrecisionMonitor
from mpexp.settings import FLOAT32, Execution, Policy, Training
from mpexp.training.alike import compute_alike, description_of
from mpexp.training.batches import Batch, Schedule
from mpexp.training.epochs import Epochs, Logs, as_validation
from mpexp.training.feed import Feed
from mpexp.training.first_call import call_once, require_compiled
from mpexp.training.progress import Observer, Silent
from mpexp.training.reuse import Reuse
from mpexp.training.runner import Runner

TIMED_STEPS = 32


class PairedTrainer:
    """The reference and its candidates, for one builder, dataset and seed."""

    start_name = "at the first weights"
    """For messages."""

    def __init__(
        self,
        build: Builder,
        dataset: Dataset,
        training: Training,
        device: Device,
        reuse: Reuse | None = None,
        trains: bool = True,
        callbacks: Callable[[], list[keras.callbacks.Callback]] | None = None,
        feed: Feed | None = None,
    ) -> None:
        """Without `trains`, the models need no loss or optimizer, and only predict.

        `callbacks` makes new ones for each training. With it, even if it makes none, epochs are validated and logged.
        """
        self._callbacks = callbacks
        self._leader: list[Logs] | None = None
        self._build, self._dataset, self._reuse = build, dataset, reuse
        self.training, self.device, self.feed = training, device, feed or Feed(dataset, training, trains)
        self.masks_in = "float32"
        """The dtype in which both sides draw their dropout masks."""
        self._runners: dict[Policy, Runner] = {}
        self._rehearsal = Construction(FLOAT32)
        self._repeats: dict[tuple[float, int, frozenset[int]], dict[str, float]] = {}
        self._scored: WeakKeyDictionary[Runner, tuple[State, Execution, dict[str, Any]]] = WeakKeyDictionary()

    @cached_property
    def _first_build(self) -> tuple[Runner, State, dict[Any, str]]:
        construction = self._rehearsal
        model = self._construct(construction)
        paths = {construction.identities[id(layer)]: path for path, layer in layer_paths(model).items()}
        paths[construction.identities[id(model)]] = model.name
        fresh = self._runner(model, False)
        _require_new_modules(model, self._build)
        start = self._first_state(fresh)
        if self._reuse and (description := description_of(model)):
            self._runners = self._reuse(description)
            for runner in self._runners.values():
                runner.feed = self.feed
            if FLOAT32 in self._runners and not compute_alike(self._runners[FLOAT32], fresh, start):
                self._runners.clear()
        return self._runners.setdefault(FLOAT32, fresh), start, paths

    @property
    def reference(self) -> Runner:
        return self._first_build[0]

    @property
    def schedule(self) -> Schedule:
        return self.feed.schedule

    @property
    def batches(self) -> list[Batch]:
        """The training batches, then the validation batches."""
        return [*self.schedule.batches, *self.feed.validation]

    def construction(self, policy: Policy) -> Construction:
        return Construction(policy, self._rehearsal)

    def origin(self, path: str) -> Origin:
        return self._rehearsal.origins[id(layer_paths(self._rehearsal.model)[path])]

    def build_again(self, policy: Policy, tensor_float32: bool = False) -> Runner:
        """A model that shares nothing with the others."""
        return self._runner(self._construct(self.construction(policy)), tensor_float32)

    def path_finder(self, construction: Construction) -> Callable[[keras.Layer], str | None]:
        """Names a candidate's layer after its float32 twin, which works even if the build never finished."""
        return lambda layer: self._first_build[2].get(construction.identities.get(id(layer)))

    def candidate(self, construction: Construction, tensor_float32: bool = False) -> Runner:
        policy, usual = construction.policy, tensor_float32 == self.device.tensor_float32
        if usual and policy in self._runners:
            return self._runners[policy]
        runner = self._runner(self._construct(construction), tensor_float32)
        if usual and self._reuse and not policy.keep_float32 and not policy.keep_bfloat16:
            self._runners[policy] = runner
        return runner

    def untrained(self) -> Run:
        """The baseline of a scan: no steps, and the weights as the builder gives them."""
        reference, start, _ = self._first_build
        mode, names, none = self._executions()[0], tuple(reference.weights), np.zeros(0)
        norms, skipped = np.zeros((0, len(names))), np.zeros(0, bool)
        return Run(mode, len(self.schedule.batches), none, names, norms, none, skipped, {}, False, [], start, start)

    def run_plainly(self) -> keras.Model:
        """One epoch of the float32 model's own `fit`, or in a scan its `predict`, without mpexp in between."""
        model, arguments = Construction(FLOAT32).run(self._build), self.feed.arguments()
        (model.fit if self.feed.trains else model.predict)(arguments.pop("x"), **arguments, verbose=0)
        return model

    def train_baseline(self, observer: Observer) -> Run:
        """In true float32. Its step time is that of the float32 that the user gets."""
        run = self._train_reference(observer)
        if not self.device.tensor_float32:
            return run
        schedule = self.schedule.first(min(len(self.schedule), TIMED_STEPS))
        timed = self.build_again(FLOAT32, True).train(schedule, run.initial_state, run.execution, Silent())
        return replace(run, metrics=run.metrics | {"step_seconds": timed.metrics["step_seconds"]})

    def _train_reference(self, observer: Observer) -> Run:
        reference, start, _ = self._first_build
        *hopes, last_resort = self._executions()
        for execution in hopes:
            try:
                return self.train(reference, start, execution, observer)
            except Exception as error:
                raise_if_out_of_memory(error)
                if reference.steps_taken:  # It compiled, so the failure is the model's.
                    raise
        return self.train(reference, start, last_resort, observer)

    def follow(self, baseline: Run) -> None:
        """Later trainings end where the callbacks ended this one, and their callbacks see its logs."""
        if baseline.epochs:
            self._leader, self.feed.schedule = baseline.epochs, self.schedule.first(len(baseline.losses))

    def epochs(self, runner: Runner, mode: Execution, observer: Observer | None = None) -> Epochs | None:
        # The runner measures what a monitor would.
        callbacks = [one for one in (self._callbacks or list)() if not isinstance(one, PrecisionMonitor)]
        if not (callbacks or (observer and self._callbacks)):
            return None
        validates = observer and self.feed.validation and internals.can_evaluate(runner.model)
        validate = partial(runner.validate, mode) if validates else dict
        return Epochs(self.schedule, callbacks, self._leader, validate, observer or Silent())

    def repeat_baseline(self, baseline: Run, roundoff: float, index: int, undone: frozenset[int]) -> dict[str, float]:
        """The metrics of float32 from `jittered` weights, without the updates of the steps in `undone`."""
        if (key := (roundoff, index, undone)) not in self._repeats:
            run = self.train(self.reference, jittered(baseline, roundoff, index), baseline.execution, undone=undone)
            self._repeats[key] = run.metrics
        return self._repeats[key]

    def train(
        self,
        runner: Runner,
        start: State,
        mode: Execution,
        observer: Observer | None = None,
        scale: float | None = None,
        undone: frozenset[int] = frozenset(),
    ) -> Run:
        """Trains and scores. An observed run is one for the record, and also gets the dataset's own metrics."""
        before = backend.active().take_memory() if self.device.kind == "gpu" else None
        between = runner.undoing(undone) if undone else self._between(runner, start)
        run = runner.train(
            self.schedule, start, mode, observer or Silent(), scale, between, self.epochs(runner, mode, observer)
        )
        metrics = dict(run.metrics)
        if before and (after := backend.active().take_memory()):
            # The other models stay on the device.
            metrics["peak_memory_bytes"] = after.peak - max(before.used - runner.variable_bytes, 0)
        if not internals.can_evaluate(runner.model):
            return replace(run, metrics=metrics)
        own, batch_losses = self._evaluate(runner, run, mode)
        rescored, reference_losses = own, batch_losses
        if runner is not self.reference:
            plain = self.reference.execution if mode == Execution.UNFUSED else mode
            rescored, reference_losses = self._evaluate(self.reference, run, plain)
        metrics |= own | {"rescored_loss": rescored["inference_loss"]}
        if self.feed.validation:
            metrics["val_rescored_loss"] = rescored["val_loss"]
            if observer and self._dataset.score:
                metrics |= self._dataset.score(runner.model)
        with np.errstate(invalid="ignore"):
            gaps = np.nan_to_num(np.abs(batch_losses - reference_losses), nan=np.inf, posinf=np.inf)
        return replace(run, metrics=metrics, worst_batch=int(gaps.argmax()))

    def logs(self, runner: Runner, state: State, execution: Execution) -> dict[str, Any]:
        """Loads `state`, and evaluates it on all the batches, unless the scoring of a training has just done so."""
        runner.load(state)
        scored, mode, logs = self._scored.get(runner, (None, None, {}))
        return logs if scored is state and mode == execution else runner.logs(self.batches, execution)

    def _evaluate(self, runner: Runner, run: Run, execution: Execution) -> tuple[dict[str, float], np.ndarray]:
        runner.load(run.final_state, self.training.seed)
        seen, batch_losses = runner.evaluate(self.schedule.batches, execution)
        if not self.feed.validation:
            self._scored[runner] = run.final_state, execution, seen
            return {"inference_loss": logged_loss(seen)}, batch_losses
        logs, held_out_losses = runner.evaluate(self.feed.validation, execution)
        return {"inference_loss": logged_loss(seen), **as_validation(logs)}, np.r_[batch_losses, held_out_losses]

    def _executions(self) -> list[Execution]:
        available, asked = backend.active().executions, self.training.execution
        if asked != Execution.AUTO:
            return [backend.require_execution(asked, self.reference.model)]
        modes = [mode for mode in available if mode != Execution.XLA or self.reference.supports_xla]
        compiled: list[Execution] = [mode for mode in modes if mode != Execution.EAGER]
        return modes if self.reference.prefers_eager or not compiled else compiled

    def _runner(self, model: keras.Model, tensor_float32: bool) -> Runner:
        return Runner(model, self.feed, self.device.arithmetic(tensor_float32))

    def _between(self, runner: Runner, start: State) -> Callable[[int], None] | None:
        return None

    def _first_state(self, fresh: Runner) -> State:
        return fresh.state()

    def _construct(self, construction: Construction) -> keras.Model:
        keras.utils.set_random_seed(int(self.training.seed))
        model = construction.run(self._build)
        if self.feed.trains:
            require_compiled(model)
        _require_new(model, construction)
        self.feed.prepare(model)
        call_once(model, self.schedule[0], self.batches if self.feed.trains else None)
        return model


def jittered(baseline: Run, roundoff: float, index: int, start: State | None = None) -> State:
    """The trainable weights of `start`, by default the first, each off by about `roundoff` of its size."""
    rng, state = np.random.default_rng(index), dict(start or baseline.initial_state)
    for name in baseline.weight_names:
        state[name] = state[name] * (1 + roundoff * rng.standard_normal(state[name].shape, np.float32))
    return state


def _require_new(model: keras.Model, construction: Construction) -> None:
    parts = [("the model", model), *((f"the layer {path}", layer) for path, layer in layer_paths(model).items())]
    parts += [("the optimizer", getattr(each, "inner_optimizer", each)) for each in optimizers_of(model)]
    for name, part in parts:
        if id(part) not in construction.identities:
            raise ModelError(
                f"The builder reuses {name}, which existed before it was called. An audit would change it, and could "
                "not give it another precision. Create it inside the builder, and copy weights with set_weights."
            )


def _require_new_modules(model: keras.Model, build: Builder) -> None:
    """Only a second build shows whether the builder wraps the same `torch.nn.Module` each time."""

    def wrappers(of: keras.Model) -> dict[str, keras.Layer]:
        return {path: one for path, one in layer_paths(of).items() if isinstance(one, keras.layers.TorchModuleWrapper)}

    again = wrappers(Construction(FLOAT32).run(build)) if wrappers(model) else {}
    for path, wrapper in wrappers(model).items():
        if path in again and again[path].module is wrapper.module and wrapper.weights:
            raise ModelError(
                f"The builder reuses the module in {path}, which existed before it was called. An audit would change "
                "it. Create it inside the builder, or wrap copy.deepcopy(module)."
            )
