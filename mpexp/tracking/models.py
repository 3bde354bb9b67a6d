"""A trained model as one of MLflow's logged models, which its registry and its loaders take."""

import shutil
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from mpexp.tracking.store import Store

NAME = "model"


@dataclass
class TrainedModel:
    file: Path
    step: int
    backend: str
    id: str | None = None
    """It is kept after a failed upload, so that the next attempt makes no second model."""

    def save(self, path: str) -> None:
        """MLflow calls this as it would a Keras model's. It gets the very file that was loaded and compared."""
        shutil.copyfile(self.file, path)

    def log(self, store: Store, run_id: str) -> None:
        import mlflow.keras
        from mlflow.entities import LoggedModelOutput
        from mlflow.models import Model

        client = store.client
        self.id = self.id or client.create_logged_model(store.experiment_id, NAME, run_id).model_id
        # Without a list, MLflow would load the model in another process to find one.
        requirements = [f"{name}=={version(name).partition('+')[0]}" for name in ("keras", self.backend)]
        with tempfile.TemporaryDirectory() as folder:
            described = Model(run_id=run_id, model_id=self.id)
            mlflow.keras.save_model(self, folder, mlflow_model=described, pip_requirements=requirements)
            client.log_model_artifacts(self.id, folder)
        client.finalize_logged_model(self.id, "READY")
        client.log_outputs(run_id, [LoggedModelOutput(self.id, self.step)])
