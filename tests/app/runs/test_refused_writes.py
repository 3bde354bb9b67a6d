"""A file that the store or the disk refuses is the only thing lost."""

import http.server
import threading
from contextlib import contextmanager

import pytest

from mpexp.tracking import address
from tests.app.runs.folders import AUDIT, TRAIN, UNSCANNED, copy_net, spiked

LARGEST_BODY = 2**17


@contextmanager
def artifact_server():
    """Gives its address and its files. It refuses a large body, as a proxy does."""
    held = {}

    class Artifacts(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if len(body) <= LARGEST_BODY:
                held[self.path] = body
            self.reply(200 if self.path in held else 413)

        def do_GET(self):
            is_listing = "?" in self.path
            self.reply(200 if is_listing or self.path in held else 404, held.get(self.path, b"{}"))

        def do_POST(self):
            self.reply(404)

        def reply(self, status, body=b"{}"):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Artifacts) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/api/2.0/mlflow-artifacts/artifacts/1", held
        server.shutdown()


def test_a_model_that_is_too_large_for_the_server_loses_no_other_file(command, project):
    import mlflow

    with artifact_server() as (location, held):
        mlflow.MlflowClient(address.sqlite_uri(project.folder / "mlflow.db")).create_experiment("mpexp", location)
        result = command(*UNSCANNED, "+model.args.width=4096")
        assert (result.status, "Not logged" in result.err) == (0, True)
        assert "seed=0: model.keras; the logged model\n" in result.err
        assert {"outcome.json", "training.json", "training.html"} <= {path.rpartition("/")[2] for path in held}
        assert command("task=compare").status == 0
    assert project.read("summary.json")[0]["ranking"]["places"][0]["model"] == str(*project.files("model.keras"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "failing",
    [
        [*TRAIN, *spiked("share", 6)],
        [*TRAIN, *spiked("norm", 6)],
        [*AUDIT, "+model.args.fronts=[norm]", "+dataset.args.scale=300"],
    ],
    ids=["NaN", "silent", "audit"],
)
def test_a_full_disk_does_not_hide_a_failure(project, failing):
    filling = "    import resource\n    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))\n    hidden = "
    copy_net(project, ("    hidden = ", filling))
    result = project.run(*failing, "model.source=net.py:build", env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert (result.status, "FAIL  mixed_float16" in result.out, "Culprit" in result.out) == (3, True, True), result
    assert ("Check the free space" in result.err, "Traceback" in result.err) == (True, False), result
