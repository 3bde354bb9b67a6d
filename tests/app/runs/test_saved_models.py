"""The saved model predicts as the trained one, or else only its weights are saved."""

import keras
import pytest

import mpexp
from mpexp.keras_support.paths import layer_paths
from mpexp.keras_support.quantization import compute_name
from tests.app.runs import net
from tests.app.runs.folders import UNSCANNED, training


def test_a_config_that_drops_an_argument_gives_the_weights_and_how_to_load_them(command, project):
    result = command(*UNSCANNED, "+model.args.fronts=[forgetful]", "hydra.run.dir=run")
    assert (result.status, training(project)["model"]) == (0, "model.weights.h5"), result
    assert all(words in result.err for words in ("would predict otherwise", "load_weights('model.weights.h5')"))
    assert not (project.folder / "run/model.keras").exists()
    model = mpexp.build_model(lambda: net.build(["forgetful"]), "mixed_float16", [])
    model.load_weights(project.folder / "run/model.weights.h5")
    loss, _ = model.evaluate(*net.data()["validation"], verbose=0)
    assert loss == pytest.approx(training(project)["metrics"]["val_loss"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fronts", "file"),
    [("nested", "model.keras"), ("sampling", "model.keras"), ("sampling,forgetful", "model.weights.h5")],
)
def test_neither_nested_models_nor_random_draws_pass_for_a_difference(command, project, fronts, file):
    assert command(*UNSCANNED, f"+model.args.fronts=[{fronts}]", "hydra.run.dir=run").status == 0
    assert training(project)["model"] == file


@pytest.mark.slow
@pytest.mark.parametrize("precision", [["policy=float8"], ["policy.keep_float32=['*/query']"]], ids=["float8", "pin"])
def test_the_transformer_loads_with_the_dtypes_inside_its_attention(command, project, precision):
    transformer = ["model=transformer", "dataset.rows=64", "train.epochs=1", "monitor.scan=false"]
    result = command("task=train", *transformer, *precision)
    assert (result.status, "Warning" in result.err) == (0, False), result
    (file,), (dtypes,) = project.files("model.keras"), project.read("dtypes.json")
    loaded = layer_paths(keras.saving.load_model(file)).values()
    assert [compute_name(layer) for layer in loaded] == [one["compute"] for one in dtypes]
