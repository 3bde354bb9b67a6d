"""What a person finds in MLflow: names, colours, dtypes, and models that its own loaders take."""

import keras
import numpy as np
import pytest

from tests.app.project import CUSTOM, SHORT, finish, roles

LOADING = """
import mlflow, numpy as np
uri = f"models:/{mlflow.search_logged_models(['1'], output_format='list')[0].model_id}"
version = mlflow.register_model(uri, "net").version
x = np.ones((2, 4), "float32")
outputs = [load(f"models:/net/{version}").predict(x) for load in (mlflow.keras.load_model, mlflow.pyfunc.load_model)]
np.save("outputs.npy", outputs)
"""


@pytest.mark.slow
def test_a_trained_model_is_registered_and_loaded_by_mlflow(command, project):
    assert command("task=train", *CUSTOM, "monitor.scan=false").status == 0
    loading = finish(project.start(LOADING, python=["-c"], env={"MLFLOW_TRACKING_URI": "sqlite:///mlflow.db"}))
    assert loading.status == 0, loading.err
    expected = keras.saving.load_model(*project.files("model.keras")).predict(np.ones((2, 4), "float32"), verbose=0)
    np.testing.assert_array_equal(np.load(project.folder / "outputs.npy"), [expected] * 2)


@pytest.mark.slow
def test_the_runs_of_a_sweep_are_told_apart_by_name_colour_and_dtypes(command, project):
    faulty = ["model=custom", "model.source=net.py:faulty", "dataset.source=net.py:data", *SHORT]
    result = command("-m", *faulty, "policy=mixed_float16,mixed_bfloat16", "repair=true")
    assert result.status == 3
    runs = {run.info.run_name.partition(" seed")[0]: run for run in roles(project.runs(), "audit", "baseline")}
    dtypes = {name: run.data.params["dtypes.loud"] for name, run in runs.items()}
    assert dtypes == {"float32": "float32", "FAIL mixed_float16": "float16", "mixed_bfloat16": "bfloat16"}
    assert {run.info.status for run in runs.values()} == {"FINISHED"}
    assert len({run.data.tags["mlflow.runColor"] for run in runs.values()}) == 3
    patch = result.out.partition("To apply it: git apply ")[2].splitlines()[0]
    assert "mixed_bfloat16" in (project.folder / patch).read_text()
