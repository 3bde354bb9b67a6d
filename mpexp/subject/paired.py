"""Builds the float32 reference and its candidates, and trains them from the same weights on the same batches."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np

from mpexp import backend
from mpexp.backend import Device
from mpexp.backend.gradients import optimizers_of
from mpexp.backend.protocol import Memory
from mpexp.data.dataset import Dataset
from mpexp.engine.progress import Progress, Silent
from mpexp.errors import ModelError, raise_if_out_of_memory
from mpexp.evidence import Run, State
from mpexp.keras_support import internals
from mpexp.keras_support.building import Builder, Construction, Identity
from mpexp.keras_support.paths import layer_paths, pinnable_paths
from mpexp.monitor import PrecisionMonitor
from mpexp.observations import Weights
from mpexp.script.programs import Program
from mpexp.settings import FLOAT32, Execution, Policy, Training
from mpexp.subject.alike import compute_alike, description_of
from mpexp.subject.habits import learn_steps, warm_up
from mpexp.subject.reference import require_unquantized, widen, widened
from mpexp.subject.reuse import Reuse
from mpexp.subject.runner import Habits, Runner
from mpexp.training.batches import Batch
from mpexp.training.epochs import Epochs, Logs, as_validation
from mpexp.training.feed import Feed
from mpexp.training.first_call import require_compiled
from mpexp.training.indexed import Schedule
from mpexp.training.saving import set_weights

TIMED_STEPS = 32
RESCORED = {"inference_loss": "rescored_loss", "val_loss": "val_rescored_loss"}
"""The name of each loss once the candidate's weights are scored in float32."""


class PairedTrainer:
    """The reference and its candidates, for one builder, dataset and seed."""

    start_name = Weights.FIRST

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
        method: str | None = None,
        program: Program | None = None,
        rehearsal: Construction | None = None,
    ) -> None:
        """Without `trains`, the models need no loss or optimizer, and only predict.

        `callbacks` makes new ones for each training. With it, even if it makes none, epochs are validated and logged.
        `method` is what a scan examines, `program` holds the builder's files, and `rehearsal` is the first build,
        if that is finished already.
        """
        self._callbacks = callbacks
        self._leader: list[Logs] | None = None
        self._build, self._dataset, self._reuse = build, dataset, reuse
        self.training, self.device, self.feed = training, device, feed or Feed(dataset, training, trains, method)
        self.program = program
        self.masks_in = "float32"
        """The dtype in which both sides draw their dropout masks."""
        self.widened: str | None = None
        """What the model narrows itself, which the reference keeps in float32 instead."""
        self.unwatched: str | None = None
        """Why the reference's operations could not be watched."""
        self._habits: Habits | None = None
        self._identities: dict[int, Identity] = {}
        """Those of the latest candidate's layers."""
        self._runners: dict[Policy, Runner] = {}
        self._unshared: dict[Policy, Runner] = {}
        self._rehearsal = rehearsal or Construction(FLOAT32, postpones=True)
        self._repeats: dict[tuple[Hashable, frozenset[int]], dict[str, float]] = {}
        self._scored: WeakKeyDictionary[Runner, tuple[State, Execution, dict[str, Any]]] = WeakKeyDictionary()

    @cached_property
    def _first_build(self) -> tuple[Runner, State, dict[Any, str]]:
        construction = self._rehearsal
        fresh = self._built(construction, False)
        model = fresh.model
        made = [pair for pair in pinnable_paths(model).items() if id(pair[1]) in construction.identities]
        paths = {construction.identities[id(layer)]: path for path, layer in made}
        paths[construction.identities[id(model)]] = model.name
        _require_new_modules(model, self._build)
        start = self._first_state(fresh)
        self.widened, self.unwatched = widen(fresh, start)
        self._habits = fresh.habits = learn_steps(fresh, start)
        description = description_of(model) if self._reuse and not self.widened else None
        if self._reuse and description:
            self._runners = self._reuse(description)
            for runner in self._runners.values():
                runner.feed = self.feed
            if FLOAT32 in self._runners and not compute_alike(self._runners[FLOAT32], fresh, start):
                self._runners.clear()
        return self._runners.setdefault(FLOAT32, fresh), start, paths

    @property
    def is_built(self) -> bool:
        return "_first_build" in vars(self)

    @property
    def reference(self) -> Runner:
        return self._first_build[0]

    @property
    def start(self) -> State:
        """The weights that both sides start from."""
        return self._first_build[1]

    @property
    def schedule(self) -> Schedule:
        return self.feed.schedule

    @property
    def batches(self) -> list[Batch]:
        """The training batches, then the validation batches."""
        return [*self.schedule.batches, *self.feed.validation]

    @property
    def scored_batches(self) -> list[Batch]:
        return self.batches if self.reference.evaluates_training else self.feed.validation

    @property
    def rehearsal(self) -> Construction:
        """The first build, which knows where the user's code made each part."""
        return self._rehearsal

    def created(self) -> dict[str, str]:
        model, origins = self._rehearsal.model, self._rehearsal.origins
        parts: dict[str, Any] = dict(pinnable_paths(model))
        for where, made in ("loss", internals.given_losses(model)[0]), ("optimizer", optimizers_of(model)):
            others = [getattr(one, "inner_optimizer", one) for one in keras.tree.flatten(made)]
            parts |= {where: others[0]} if len(others) == 1 else {}
        lines = {where: origins[id(part)].line for where, part in parts.items() if id(part) in origins}
        return {where: line for where, line in lines.items() if line}

    def build_again(self, policy: Policy, tensor_float32: bool = False) -> Runner:
        """Builds a model that shares nothing with the others."""
        return self._built(self._construction(policy), tensor_float32)

    def edited_candidate(self, policy: Policy, tensor_float32: bool, edit: Callable[[Builder], keras.Model]) -> Runner:
        """Builds the candidate that `edit` makes with the user's builder."""
        construction = self._construction(policy)
        self._identities = construction.identities
        return self._built(construction, tensor_float32, partial(edit, self._build))

    def candidate(self, policy: Policy, tensor_float32: bool = False) -> Runner:
        is_usual = tensor_float32 == self.device.tensor_float32
        # Integer weights are made from this seed's, and cannot be loaded. So no other seed can use that model.
        runners = self._unshared if policy.precision.is_for_serving else self._runners
        if is_usual and policy in runners:
            self._identities = {}
            return runners[policy]
        construction = self._construction(policy)
        self._identities = construction.identities
        runner = self._built(construction, tensor_float32)
        if is_usual and (self._reuse or not self.feed.trains) and not policy.keep_float32 and not policy.keep_bfloat16:
            runners[policy] = runner
        return runner

    def candidates_path(self, layer: keras.Layer) -> str | None:
        """Names a layer of the latest candidate after its float32 twin, even if its build never finished."""
        runners = (self._runners | self._unshared).values()
        reused = (path for runner in runners for path, one in runner.layers.items() if one is layer)
        return self._first_build[2].get(self._identities.get(id(layer))) or next(reused, None)

    def untrained(self) -> Run:
        """Gives the baseline of a scan: no steps, and the weights as the builder gives them."""
        reference, start, _ = self._first_build
        mode, names, none = self._executions()[0], tuple(reference.weights), np.zeros(0)
        norms, skipped = np.zeros((0, len(names))), np.zeros(0, bool)
        return Run(mode, len(self.schedule.batches), none, names, norms, none, skipped, {}, False, [], start, start)

    def run_plainly(self) -> keras.Model:
        """Runs one epoch of the float32 model's own `fit`, or in a scan its `predict`, without mpexp in between."""
        model, arguments = Construction(FLOAT32).run(self._build), self.feed.arguments()
        (model.fit if self.feed.trains else model.predict)(arguments.pop("x"), **arguments, verbose=0)
        return model

    def train_baseline(self, progress: Progress) -> Run:
        """Trains in true float32. Its step time is that of the float32 that the user gets."""
        run = self._train_reference(progress)
        if not self.device.tensor_float32:
            return run
        schedule = self.schedule.first(min(len(self.schedule), TIMED_STEPS))
        timed = self.build_again(FLOAT32, True).train(schedule, run.initial_state, run.execution, Silent())
        return replace(run, metrics=run.metrics | {"step_seconds": timed.metrics["step_seconds"]})

    def _train_reference(self, progress: Progress) -> Run:
        reference, start, _ = self._first_build
        *hopes, last_resort = self._executions()
        for execution in hopes:
            try:
                return self.train(reference, start, execution, progress)
            except Exception as error:
                raise_if_out_of_memory(error)
                if reference.steps_taken:  # It compiled, so the failure is the model's.
                    raise
        return self.train(reference, start, last_resort, progress)

    def follow(self, baseline: Run) -> None:
        """Later trainings end where the callbacks ended this one, and their callbacks see its logs."""
        if baseline.epochs:
            self._leader, self.feed.schedule = baseline.epochs, self.schedule.first(len(baseline.losses))

    def epochs(self, runner: Runner, mode: Execution, progress: Progress | None = None) -> Epochs | None:
        # The runner measures what a monitor would.
        callbacks = [one for one in (self._callbacks or list)() if not isinstance(one, PrecisionMonitor)]
        if not (callbacks or (progress and self._callbacks)):
            return None
        validates = progress and self.feed.validation and internals.can_evaluate(runner.model)
        validate = partial(runner.validate, mode) if validates else dict
        return Epochs(self.schedule, callbacks, self._leader, validate, progress or Silent())

    def baseline_from(self, start: State, mode: Execution, undone: frozenset[int], key: Hashable) -> dict[str, float]:
        if (key, undone) not in self._repeats:
            self._repeats[key, undone] = self.train(self.reference, start, mode, undone=undone).metrics
        return self._repeats[key, undone]

    def train(
        self,
        runner: Runner,
        start: State,
        mode: Execution,
        progress: Progress | None = None,
        scale: float | None = None,
        undone: frozenset[int] = frozenset(),
    ) -> Run:
        """Trains and scores. An observed run is one for the record, and also gets the dataset's own metrics."""
        before = _memory_in_use() if self.device.kind == "gpu" else None
        between = runner.undoing(undone) if undone else self._between(runner, start)
        run = runner.train(
            self.schedule, start, mode, progress or Silent(), scale, between, self.epochs(runner, mode, progress)
        )
        metrics = dict(run.metrics)
        if before and (after := backend.active().take_memory()):
            # The other models stay on the device.
            metrics["peak_memory_bytes"] = after.peak - max(before.used - runner.variable_bytes, 0)
        run = replace(run, metrics=metrics)
        return self._scored_run(runner, run, for_the_record=bool(progress)) if self._can_score else run

    def metrics_at(self, runner: Runner, state: State, mode: Execution) -> dict[str, np.ndarray]:
        """Evaluates nothing if the scoring of a training has just done so."""
        runner.load(state)
        scored, scored_in, logs = self._scored.get(runner, (None, None, {}))
        return (
            runner.metrics_in(logs)
            if scored is state and scored_in == mode
            else runner.metrics(self.scored_batches, mode)
        )

    @property
    def _can_score(self) -> bool:
        return internals.can_evaluate(self.reference.model) and bool(self.scored_batches)

    def _scored_run(self, runner: Runner, run: Run, for_the_record: bool) -> Run:
        metrics, mode = dict(run.metrics), run.execution
        if runner.averaged:
            runner.load(runner.averaged, self.training.seed)
            averaged_loss = runner.loss_in(runner.logs(self.scored_batches, mode))
            metrics |= {} if averaged_loss is None else {"averaged_loss": averaged_loss}
        found, batch_losses = self._evaluate(runner, run, mode)
        rescored, reference_losses = found, batch_losses
        if runner is not self.reference:
            plain = self.reference.execution if mode == Execution.UNFUSED else mode
            rescored, reference_losses = self._evaluate(self.reference, run, plain)
        metrics |= found | {new: rescored[name] for name, new in RESCORED.items() if name in rescored}
        if for_the_record and self.feed.validation and self._dataset.score:
            metrics |= self._dataset.score(runner.model)
        with np.errstate(invalid="ignore"):
            gaps = np.nan_to_num(np.abs(batch_losses - reference_losses), nan=np.inf, posinf=np.inf)
        return replace(run, metrics=metrics, worst_batch=int(gaps.argmax()))

    def _evaluate(self, runner: Runner, run: Run, mode: Execution) -> tuple[dict[str, float], np.ndarray]:
        """Gives the metrics, and the loss of each batch that has the form of the training batches."""
        runner.load(run.final_state, self.training.seed)
        training, held_out = self.schedule.batches, self.feed.validation
        metrics: dict[str, float] = {}
        batch_losses = np.zeros(len(training))
        if runner.evaluates_training:
            logs, batch_losses = runner.evaluate(training, mode)
            loss = runner.loss_in(logs)
            metrics |= {} if loss is None else {"inference_loss": loss}
            if not held_out:
                self._scored[runner] = run.final_state, mode, logs
        if held_out:
            logs, held_out_losses = runner.evaluate(held_out, mode)
            loss = runner.loss_in(logs)
            metrics |= as_validation(logs if loss is None else logs | {"loss": loss})
            if _form_of(held_out[0]) == _form_of(training[0]):
                batch_losses = np.r_[batch_losses, held_out_losses]
        return metrics, batch_losses

    def _executions(self) -> list[Execution]:
        available, asked = backend.active().executions, self.training.execution
        if self.feed.step_method:
            return [Execution.EAGER]
        if asked != Execution.AUTO:
            return [backend.require_execution(asked, self.reference.model)]
        modes = [mode for mode in available if mode != Execution.XLA or self.reference.supports_xla]
        compiled: list[Execution] = [mode for mode in modes if mode != Execution.EAGER]
        return modes if self.reference.prefers_eager or not compiled else compiled

    def _runner(self, model: keras.Model, arithmetic: backend.Arithmetic, habits: Habits) -> Runner:
        return Runner(model, self.feed, arithmetic, habits)

    def _between(self, runner: Runner, start: State) -> Callable[[int], None] | None:
        return None

    def _first_state(self, fresh: Runner) -> State:
        return fresh.state()

    def _construction(self, policy: Policy) -> Construction:
        return Construction(policy, self._rehearsal, postpones=True)

    def _built(self, construction: Construction, tensor_float32: bool, build: Builder | None = None) -> Runner:
        keras.utils.set_random_seed(int(self.training.seed))
        model = construction.run(build or self._build) if construction.model is None else construction.model
        if self.feed.trains:
            require_compiled(model)
        _require_new(model, construction)
        require_unquantized(layer_paths(model))
        self.feed.prepare(model)
        arithmetic = partial(_running_under, construction.policy, self.device.arithmetic(tensor_float32))
        # Code that makes half-precision weights of its own also casts to them.
        is_narrow = construction.widened_weights or (construction.policy == FLOAT32 and self.widened)
        with (
            internals.global_policy(construction.policy.keras_name),
            backend.active().widened() if is_narrow else nullcontext(),
        ):
            habits = warm_up(model, self.feed, self._habits)
        if construction.policy.precision.is_for_serving:
            set_weights(model, self.start)
            construction.quantize_for_serving()
        return self._runner(
            model, widened(arithmetic) if is_narrow or construction.widened_weights else arithmetic, habits
        )


@contextmanager
def _running_under(policy: Policy, arithmetic: backend.Arithmetic) -> Iterator[None]:
    """A layer that is made anew at each call, as by `layers.concatenate`, takes the global policy of that moment."""
    with internals.global_policy(policy.keras_name), arithmetic():
        yield


def _memory_in_use() -> Memory | None:
    """Collects first. An earlier model that was freed during a training would hide as much of that training's peak."""
    gc.collect()
    return backend.active().take_memory()


def _form_of(batch: Batch) -> list[Any]:
    return [path for path, _ in keras.tree.flatten_with_path(batch)]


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
