"""The weights at which inference is compared, and float32 on jittered copies of them and of the data."""

from mpexp.engine.bench import Bench
from mpexp.engine.floor import jittered_data, jittered_state
from mpexp.engine.subject import Batch
from mpexp.evidence import State
from mpexp.observations import Snapshot


def why_no_inference(bench: Bench) -> str | None:
    run = bench.evidence.candidate
    spoilt = bench.spoilt(run.final_state) if run else []
    return f"Training left {spoilt[0]} not finite, so there is no trained model to compare." if spoilt else None


def inference_state(bench: Bench) -> tuple[Snapshot, State]:
    """Gives the last weights, with the scales that a quantized layer would have learnt from the training data."""
    weights, state = bench.last_weights()
    batches = bench.subject.batches[: bench.baseline.steps_per_epoch]
    return Snapshot(weights, training=False), bench.subject.with_scales(bench.candidate, state, batches, False)


class Shaker:
    def __init__(self, bench: Bench, state: State) -> None:
        self._bench, self._state = bench, state
        # A jitter as large as a coarse format's rounding would excuse whatever that format does.
        self.format = bench.evidence.format if bench.evidence.is_coarse else bench.evidence.coarsest

    def load_jittered(self, roundoffs: float, index: int) -> None:
        """Loads jittered weights into the reference. Its random streams run on, so that each shake draws afresh."""
        reference, trained = self._bench.reference, self._bench.baseline.weight_names
        state = jittered_state(self._state, trained, roundoffs * self.format.roundoff, index)
        seeds = reference.seeds
        reference.load({name: value for name, value in state.items() if name not in seeds}, index + 1)

    def jittered(self, batch: Batch, roundoffs: float, index: int, whole_numbers: bool = False) -> Batch:
        return jittered_data(batch[0], roundoffs, self.format, index, whole_numbers), *batch[1:]
