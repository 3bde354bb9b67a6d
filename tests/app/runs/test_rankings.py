"""A ranking compares like with like, and knows which end is best."""

import pytest

from tests.app.project import BARE

TWO_OUTPUTS = """
NAMES = ("error_type", "severity")

def named(width=4):
    inputs = keras.Input((4,))
    hidden = keras.layers.Dense(width, "relu")(inputs)
    model = keras.Model(inputs, {name: keras.layers.Dense(3, "softmax", name=name)(hidden) for name in NAMES})
    metrics = {name: ["accuracy", agreement] for name in NAMES}
    model.compile(keras.optimizers.Adam(0.05), dict.fromkeys(NAMES, "sparse_categorical_crossentropy"), metrics=metrics)
    return model

def agreement(labels, scores):
    return keras.ops.max(scores, axis=-1)

def labelled():
    x, _ = data()
    y = x[:, :3].argmax(axis=1)
    return {"train": (x[:192], dict.fromkeys(NAMES, y[:192])), "validation": (x[192:], dict.fromkeys(NAMES, y[192:]))}
"""
WIDTHS = ["-m", "task=train", "model=custom", "model.source=net.py:named", "dataset.source=net.py:labelled"]
WIDTHS += ["policy=float32", "train.epochs=3", "+model.args.width=1,32"]
LOSSES = ["-m", "task=train", *BARE, "policy=float32", "model.loss=mean_absolute_error,log_cosh"]


def ranking(project):
    return project.read("summary.json")[-1]["ranking"]


@pytest.mark.slow
def test_the_name_of_an_output_does_not_turn_an_accuracy_round(command, project):
    project.add(TWO_OUTPUTS)
    assert command(*WIDTHS, "rank.metric=val_error_type_accuracy").status == 0
    best, worst = ranking(project)["places"]
    assert (ranking(project)["mode"], best["mean"] > worst["mean"]) == ("max", True)
    unknown = command("task=compare", "rank.metric=val_error_type_agreement")
    assert (unknown.status, "Add rank.mode=max or rank.mode=min" in unknown.err) == (1, True), unknown


def test_a_direction_that_nothing_tells_is_asked_for_before_training(command, project):
    project.add(TWO_OUTPUTS)
    result = command(*WIDTHS, "rank.metric=val_severity_agreement")
    assert (result.status, "Add rank.mode=max" in result.out, project.files("checkpoint.npz")) == (1, True, []), result


@pytest.mark.slow
@pytest.mark.parametrize(("metrics", "ranked_by"), [("[mse]", "val_mse"), ("[]", None)])
def test_different_losses_are_ranked_by_a_shared_metric_or_not_at_all(command, project, metrics, ranked_by):
    result = command(*LOSSES, f"train.metrics={metrics}")
    assert (result.status, "minimise different losses" in result.out) == (0, True), result
    assert (ranking(project) or {}).get("metric") == ranked_by
