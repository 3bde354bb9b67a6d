"""Healthy evidence, for each test to plant one fault in."""

from dataclasses import replace

import numpy as np

from mpexp.evidence import Evidence, LayerDtypes, Replay, Run, Work
from mpexp.observations import (
    LOSS,
    OPTIMIZER,
    PREDICT,
    TRAIN_STEP,
    Kind,
    Observation,
    Place,
    Quantity,
    Snapshot,
    Weights,
)
from mpexp.settings import Policy

ROUNDOFF = 2.0**-11
STEPS = 40
LOSSES = np.linspace(2, 0.5, STEPS)


def metrics(loss=0.6, **others):
    return {"final_loss": loss, "inference_loss": loss, "rescored_loss": loss, **others}


def run(**changes):
    weights = {"hidden/kernel": np.ones(4, np.float32), "head/kernel": np.ones(4, np.float32)}
    healthy = Run(
        execution="xla",
        steps_per_epoch=10,
        losses=LOSSES,
        weight_names=tuple(weights),
        gradient_norms=np.ones((STEPS, 2)),
        loss_scales=np.ones(STEPS),
        skipped=np.zeros(STEPS, bool),
        metrics=metrics(),
        final_state=weights,
        last_update={name: np.full(4, 1e-4, np.float32) for name in weights},
    )
    return replace(healthy, **changes)


def scaled(skips=(), **changes):
    skipped = np.isin(np.arange(STEPS), skips)
    scales = 2.0 ** (15 - np.r_[0, np.cumsum(skipped)[:-1]])
    norms = np.where(skipped[:, None], np.inf, np.ones((STEPS, 2)))
    return run(**{"dynamic_scale": True, "skipped": skipped, "loss_scales": scales, "gradient_norms": norms, **changes})


PLACES = {
    **dict.fromkeys((Quantity.PREDICTION, Quantity.ROW), PREDICT),
    **dict.fromkeys((Quantity.STEP_LOSS, Quantity.UPDATE, Quantity.SCALING, Quantity.SKIP), TRAIN_STEP),
    **dict.fromkeys((Quantity.GRADIENT_SIZE, Quantity.UPDATE_SIZE), OPTIMIZER),
    **dict.fromkeys((Quantity.DRIFT, Quantity.WEIGHT_UPDATE), Place(Kind.STATE, "hidden/mean")),
    Quantity.FINITE_WEIGHT: replace(OPTIMIZER, part="hidden/kernel"),
    Quantity.FINAL_LOSS: replace(LOSS, part="final_loss"),
    Quantity.METRIC: Place(Kind.METRIC, "metric/auc"),
}


def seen(quantity, error, where="hidden", kind=Kind.LAYER, **changes):
    """One observation, at the place that suits its quantity, or else of the stage `where`."""
    observation = Observation(
        Place(kind, where), Snapshot(Weights.FIRST), quantity, error, reference=1.0, candidate=1.0
    )
    if quantity in PLACES:
        return replace(observation, **{"place": PLACES[quantity], **changes})
    replay = Replay(where, error / ROUNDOFF, None, None, 3.0, 0.01, 0.0, kind)
    return replace(observation, **{"replay": replay, **changes})


def modes(**losses):
    """The loss in each execution mode, or the text of its crash. The usual one is 0.6."""

    def of(mode, loss):
        observation = Observation(replace(LOSS, part=mode), Snapshot(Weights.TRAINED), Quantity.MODE, np.inf)
        if isinstance(loss, str):
            return replace(observation, detail=loss)
        return replace(observation, error=abs(loss - 0.6) / 0.6, reference=0.6, candidate=loss)

    return [of(mode, loss) for mode, loss in losses.items()]


HEALTHY = (
    seen(Quantity.OUTPUT, 0.7 * ROUNDOFF),
    seen(Quantity.GRADIENT, 0.9 * ROUNDOFF),
    seen(Quantity.LOST_GRADIENT, 0.0),
    seen(Quantity.GRADIENT_SIZE, 1.0),
    seen(Quantity.STEP_LOSS, 1e-4),
    seen(Quantity.UPDATE, 1e-2),
    seen(Quantity.DRIFT, 0.01, floor=0.01),
    seen(Quantity.SCALING, 0.0, floor=0.0),
    seen(Quantity.SKIP, 0.13),
    seen(Quantity.PREDICTION, 0.001),
    seen(Quantity.METRIC, 0.001),
    seen(Quantity.FINAL_LOSS, 0.0),
    *modes(xla=0.6, graph=0.6001, eager=0.6001),
)


def evidence(*planted, candidate=None, baseline=None, policy="mixed_float16", **changes):
    """The planted observations take the place of the healthy ones of their quantities."""
    baseline, candidate = baseline or run(), candidate or scaled()
    kept = [one for one in HEALTHY if one.quantity not in {other.quantity for other in planted}]
    replays = tuple(one.replay for one in (*planted, *kept) if one.quantity == Quantity.OUTPUT)
    healthy = Evidence(
        Policy(policy),
        baseline,
        candidate,
        dtypes=(
            LayerDtypes("hidden", "Dense", "float16", "float32", "float16"),
            LayerDtypes("head", "Dense", "float32", "float32", "float32"),
        ),
        replays=replays,
        measurements=replays,
        heads={"head": "float32"},
        weight_dtypes=dict.fromkeys(baseline.weight_names, "float32"),
        non_finite_outputs=0.0,
        observations=(*planted, *kept),
        own_step=True,
        rows=128,
        work=Work(100, 90, {}),
    )
    return replace(healthy, **changes)
