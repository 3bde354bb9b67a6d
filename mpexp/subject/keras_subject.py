"""Everything that the engine asks of a model, answered for Keras."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np

from mpexp import backend
from mpexp.backend.gradients import loss_scale
from mpexp.engine.causes.trace import Trace
from mpexp.engine.progress import Progress, Silent
from mpexp.engine.subject import Batch, FirstPass, InputPipeline, MetricTrace, Outline, ScalerRuns, Written
from mpexp.errors import MpexpError, raise_if_out_of_memory
from mpexp.evidence import Crash, Evidence, Run, State
from mpexp.formats.closeness import norm
from mpexp.keras_support.building import check_pins, require_mode
from mpexp.keras_support.objectives import metric_directions
from mpexp.keras_support.quantization import without_scales
from mpexp.keras_support.tensors import as_tensors, to_array
from mpexp.observations import Unexamined
from mpexp.settings import Execution, Policy
from mpexp.subject import builder, hardware, scales, tracing
from mpexp.subject.capture import Capture
from mpexp.subject.crash_operands import read_by_crash
from mpexp.subject.crashes import locate_crash
from mpexp.subject.first_pass import first_pass_of
from mpexp.subject.habits import failure_of
from mpexp.subject.isolation import isolated
from mpexp.subject.metrics import trace_metric
from mpexp.subject.optimizers import OptimizerPair
from mpexp.subject.outline import metrics_in, outline_of
from mpexp.subject.paired import PairedTrainer
from mpexp.subject.passes import CapturePair
from mpexp.subject.runner import Runner
from mpexp.subject.scaler import scaler_runs
from mpexp.subject.work import count_work
from mpexp.subject.written import written_pins


class KerasSubject(PairedTrainer):
    """`mpexp.engine.subject` describes each method."""

    origin: str | None = None
    is_before_training = False

    @property
    def trains(self) -> bool:
        return self.feed.trains

    @property
    def setting(self) -> tuple[int, str, str]:
        return self.training.seed, self.device.name, keras.backend.backend()

    @property
    def outline(self) -> Outline:
        metrics, own_metrics = metrics_in(self.reference.model) if self.trains else ((), False)
        return replace(self._outline, metrics=metrics, own_metrics=own_metrics)

    @cached_property
    def _outline(self) -> Outline:
        outline = outline_of(self.reference)
        outline = replace(outline, created=self.created(), unexamined=(*outline.unexamined, *self._dataset.unexamined))
        if not self.unwatched:
            return outline
        unwatched = Unexamined("reference", f"Its operations could not be seen to be float32. {self.unwatched}")
        return replace(outline, unexamined=(*outline.unexamined, unwatched))

    def pipeline(self) -> InputPipeline | None:
        return None

    # The course of an audit

    @contextmanager
    def isolated(self) -> Iterator[None]:
        with isolated(self.device, lambda: self.masks_in) as self._stand_ins:
            yield

    def prepare(self, policy: Policy) -> None:
        with self._in_float32():
            check_pins(policy, self.reference.model)
        require_mode(self.rehearsal.model, policy)
        builder.require_something_quantized(self, policy)

    def train_baseline(self, progress: Progress) -> Run:
        if not self.trains:
            return self.untrained()
        with self._in_float32():
            progress.begin("baseline", len(self.schedule))
            return super().train_baseline(progress)

    def cautions(self, policy: Policy) -> list[str]:
        slow_path = self.device.slow_path(policy.lowest_dtype)
        return [*self.device.warnings, *sorted(self._stand_ins), *filter(None, [slow_path])]

    def locate(self, error: Exception, phase: str) -> Crash:
        builder.require_policys_fault(self, error, phase)
        crash = locate_crash(error, phase, self.candidates_path, self.reference.model.name)
        return hardware.with_cudnn(crash, self.reference, self.device)

    def require_repeatable(self, evidence: Evidence) -> None:
        builder.require_repeatable(self, evidence)

    def written(self, given: Policy, pinned: Evidence) -> Written:
        return written_pins(self, given, pinned)

    def read_by_crash(self, policy: Policy) -> list[str]:
        return read_by_crash(self, policy, [step for _, step in self.eager_steps()])

    @contextmanager
    def _in_float32(self) -> Iterator[None]:
        try:
            yield
        except MpexpError:
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            raise builder.whose_fault(self, error) from error

    def for_serving(self, policy: Policy) -> keras.Model:
        """Gives the model under the policy, with the weights that a scan compared."""
        side = self.candidate(policy, self.tensor_float32)
        side.load(self.with_scales(side, self.start, self.schedule.batches, False))
        return side.model

    # Training

    def batch_at(self, step: int) -> Batch:
        return self.schedule[step]

    def train_briefly(self, side: Runner, start: State, mode: Execution, steps: int, scale: float | None = None) -> Run:
        return side.train(self.schedule.first(steps), start, mode, Silent(), scale)

    def state_at(self, side: Runner, run: Run, step: int) -> tuple[int, State]:
        return side.state_at(run, step, self.schedule, self.epochs(side, run.execution))

    def scaler_runs(self, policy: Policy, mode: Execution) -> ScalerRuns:
        return scaler_runs(self, policy, mode, self.reference.evaluates_training)

    def executions(self, side: Runner) -> list[Execution]:
        return [mode for mode in backend.active().executions if mode != Execution.XLA or side.supports_xla]

    def quickest(self, mode: Execution) -> Execution:
        """XLA's convolutions on a CPU take many times as long as a graph's."""
        return Execution.GRAPH if mode == Execution.XLA and Execution.GRAPH in backend.active().executions else mode

    # Eager passes

    def first_pass(self, side: Runner, policy: Policy) -> FirstPass:
        side.load(self.start)
        capture = Capture(side, self.schedule[0], self.trains)
        return first_pass_of(capture, None if side is self.reference else count_work(capture, policy))

    def paired_pass(self, candidate: Runner, state: State, batch: Batch, training: bool) -> CapturePair:
        return CapturePair(self.reference, candidate, state, batch, training)

    def eager_loss(self, side: Runner, batch: Batch, training: bool) -> float:
        return Capture(side, batch, training).loss

    def eager_steps(self) -> list[tuple[str, Callable[[Runner], Any]]]:
        return self._eager_steps

    @cached_property
    def _eager_steps(self) -> list[tuple[str, Callable[[Runner], Any]]]:
        def on_a_batch(step: Callable[[Runner, Batch], Any], side: Runner) -> Any:
            with side.unchanged():
                return step(side, as_tensors(self.schedule[0]))

        of_training = {"in the training step": Runner.dry_step, "in evaluate": Runner.eager_test} if self.trains else {}
        steps = [
            (phase, partial(on_a_batch, step))
            for phase, step in (of_training | {"in predict": Runner.eager_predict}).items()
        ]
        return [(phase, step) for phase, step in steps if not failure_of(partial(step, self.reference))]

    def step_figures(self, side: Runner, batch: Batch, scale: float) -> tuple[float, np.ndarray]:
        side.set_loss_scale(scale)
        with side.unchanged():
            step = side.dry_step(as_tensors(batch))
        norms = [
            norm(to_array(backend.active().as_tensor(gradient))) / float(to_array(loss_scale(call.receiver)))
            for call in step.handovers
            for gradient, weight in zip(call.gradients, call.weights, strict=True)
            if not getattr(weight, "overwrite_with_gradient", False)
        ]
        loss = side.loss_in(step.logs)
        return math.nan if loss is None else loss, np.array(norms)

    def eager_outputs(self, side: Runner, batch: Batch) -> list[np.ndarray]:
        return list(map(to_array, Capture(side, batch, False).outputs))

    def drawing_as(self, mode: Execution) -> AbstractContextManager[None]:
        return backend.active().drawing_as(mode)

    def trace_predict_step(self, side: Runner, batch: Batch) -> Trace:
        return tracing.trace_predict_step(side, batch)

    def trace_train_step(self, side: Runner, batch: Batch, result: str, scale: float) -> Trace:
        return tracing.trace_train_step(side, batch, result, scale)

    def optimizer_trial(self, candidate: Runner, state: State) -> OptimizerPair:
        return OptimizerPair(self.reference, candidate, state, self.schedule[0])

    def metric_directions(self) -> dict[str, str | None]:
        return metric_directions(self.reference.model)

    def trace_metric(self, candidate: Runner, name: str) -> MetricTrace:
        return trace_metric(self.reference, candidate, self.scored_batches, name)

    # Quantized layers

    def with_scales(self, side: Runner, state: State, batches: Sequence[Batch], training: bool) -> State:
        return scales.with_scales(state, self.reference, side, batches, training)

    def scale_growths(self, start: State, run: Run) -> dict[str, float]:
        return scales.scale_growths(start, run)

    def without_scales(self, state: State) -> State:
        return without_scales(state)

    # The device

    @property
    def tensor_float32(self) -> bool:
        return self.device.tensor_float32

    @property
    def tensor_float32_off(self) -> str | None:
        return backend.active().tensor_float32_off if backend.active().uses_tensor_float32() else None

    def feels_tensor_float32(self, candidate: Runner, state: State, evidence: Evidence, pins: Sequence[str]) -> bool:
        return hardware.feels_tensor_float32(self, candidate, state, evidence, pins)

    def compiled_memory(self, side: Runner, asked: bool) -> int | None:
        return hardware.compiled_memory(side, self.schedule[0], asked)
