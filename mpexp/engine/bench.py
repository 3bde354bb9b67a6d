"""What an observer works with: the subject, its candidate, and the evidence so far."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

from mpexp.engine.limits import StageLimits
from mpexp.engine.progress import Progress
from mpexp.engine.subject import Batch, Side, Subject
from mpexp.errors import MpexpError, raise_if_out_of_memory, summarise
from mpexp.evidence import Evidence, Run, State
from mpexp.formats.finiteness import spoilt_weights, with_infinities
from mpexp.observations import Doubt, Observation, Quantity, Replay, Snapshot, Unexamined, Weights
from mpexp.settings import Execution

Outcome = TypeVar("Outcome")
Record = Observation | Unexamined
OUTPUTS = (Quantity.OUTPUT, Quantity.RANGE, Quantity.COARSE_OUTPUT)
"""Each replay of a stage gives one of these."""


@dataclass(frozen=True)
class Scene:
    """The weights and the batch that a snapshot names."""

    snapshot: Snapshot
    state: State
    batch: Batch
    loss_scale: float = 1.0
    draws_as: Execution = Execution.EAGER
    """The mode whose random numbers it gets. A step that failed is replayed with those that it drew."""


class CandidateCrashed(Exception):
    """The candidate raised its `__cause__` where float32 runs."""

    def __init__(self, phase: str) -> None:
        super().__init__(phase)
        self.phase = phase


class Bench:
    def __init__(self, subject: Subject, candidate: Side, evidence: Evidence, progress: Progress) -> None:
        self.subject, self.candidate, self.evidence, self.progress = subject, candidate, evidence, progress
        self.scenes: dict[Snapshot, Scene] = {}
        """Those that were replayed."""

    @property
    def reference(self) -> Side:
        return self.subject.reference

    @property
    def baseline(self) -> Run:
        return self.evidence.baseline

    @property
    def run(self) -> Run:
        """The candidate's training. In a scan it is the baseline, which has no steps."""
        return self.evidence.candidate or self.baseline

    @property
    def fault_is_plain(self) -> bool:
        """Whether a loss or a stage has failed by the default limits. No noise is then needed to explain the rest."""
        return not self.run.finite or bool(StageLimits().failures(self.evidence))

    @property
    def inference_doubt(self) -> Doubt | None:
        return None if self.baseline.inference_settled else Doubt.UNSETTLED

    def spoilt(self, state: State) -> list[str]:
        """Names the weights that are not finite, although they are in float32."""
        suspects = {name: state[name] for name in spoilt_weights(state)}
        in_float32 = {name: self.baseline.final_state[name] for name in suspects if name in self.baseline.final_state}
        on_purpose = with_infinities(in_float32)
        shared = spoilt_weights(in_float32, on_purpose)
        return [name for name in spoilt_weights(suspects, on_purpose) if name not in shared]

    def last_weights(self, run: Run | None = None) -> tuple[Weights, State]:
        """Gives the candidate's trained weights, or float32's if it took no step or spoilt them, with their name."""
        run = run or self.evidence.candidate
        if self.evidence.is_scan:
            return Weights.GIVEN, self.baseline.final_state
        if run is None or run.first_applied is None or self.spoilt(run.final_state):
            return Weights.TRAINED_IN_FLOAT32, self.baseline.final_state
        return Weights.TRAINED, run.final_state

    def unfused_first(self) -> list[Execution]:
        """Lists the mode in which no fusion can hide an error, and then the usual one, should that lack a kernel."""
        usual = self.baseline.execution
        has_nothing_to_hide = usual == Execution.EAGER or self.evidence.format.name == "float32"
        return [usual] if has_nothing_to_hide else [Execution.UNFUSED, usual]

    def record(self, records: Iterable[Record]) -> None:
        """Adds to the evidence. What was given before an error is kept."""
        for one in records:
            if isinstance(one, Observation):
                self.evidence = replace(self.evidence, observations=(*self.evidence.observations, one))
            elif not any(known.where == one.where for known in self.evidence.unexamined):
                self.evidence = replace(self.evidence, unexamined=(*self.evidence.unexamined, one))

    def with_replays(self) -> Evidence:
        """Gives the evidence with its summaries of the replays."""
        observations = self.evidence.observations
        measurements = {id(one.replay): one.replay for one in observations if one.replay}
        outputs = [one for one in observations if one.quantity in OUTPUTS]
        return replace(self.evidence, measurements=tuple(measurements.values()), replays=_worst_replays(outputs))

    @contextmanager
    def examining(self, where: str, failure: str) -> Iterator[None]:
        """Turns an error into the stated reason for which `where` was not examined."""
        try:
            yield
        except (CandidateCrashed, MpexpError):
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            self.record([Unexamined(where, f"{failure} {summarise(error)}")])


Observer = Callable[[Bench], Iterable[Record]]
"""One measurement. It gives an observation of each thing that it measures, or the reason for having none."""


@contextmanager
def candidate_runs(phase: str) -> Iterator[None]:
    """Makes an error the candidate's crash. The subject sees to it that float32 does not share it."""
    try:
        yield
    except CandidateCrashed:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        raise CandidateCrashed(phase) from error


def in_first_that_runs(modes: Sequence[Execution], work: Callable[[Execution], Outcome]) -> Outcome:
    """Tries the modes in turn, since a device may lack a kernel in one. The last one's error is raised."""
    for mode in modes[:-1]:
        try:
            return work(mode)
        except Exception as error:
            raise_if_out_of_memory(error)
    return work(modes[-1])


def _worst_replays(outputs: list[Observation]) -> tuple[Replay, ...]:
    """Gives one replay a stage, with the largest of each error. An error that does not matter counts last."""
    groups: dict[tuple[str, str], list[tuple[Observation, Replay]]] = {}
    for one in outputs:
        if one.replay:
            groups.setdefault((one.place.path, one.place.kind), []).append((one, one.replay))

    def largest(values: Iterable[float | None]) -> float | None:
        return max((value for value in values if value is not None), default=None)

    def rank(pair: tuple[Observation, Replay]) -> tuple[bool, bool, float]:
        return pair[0].doubt != Doubt.UNSETTLED, pair[0].matters, pair[1].output_error

    return tuple(
        replace(
            max(group, key=rank)[1],
            gradient_error=largest(replay.gradient_error for _, replay in group),
            state_error=largest(replay.state_error for _, replay in group),
            largest=max(replay.largest for _, replay in group),
        )
        for group in groups.values()
    )
