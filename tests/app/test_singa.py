"""The SINGA presets against the published figures. scripts/benchmark_singa.py adds the CNN and every policy."""

import pytest

TOY_LOSSES = [0.6908, 0.5781, 0.5532, 0.5157, 0.4505, 0.3674, 0.2854, 0.2322, 0.1945, 0.1665, 0.1370]


@pytest.mark.exhaustive
def test_the_toy_matches_in_float32_and_stalls_in_bfloat16_within_the_5x_rule(command, project):
    assert command("+experiment=singa_toy", "policy=bfloat16").status == 3
    (report,) = project.read("report.json")
    history = project.store().client.get_metric_history(report["baseline_run_id"], "loss")
    losses = {metric.step: metric.value for metric in history}
    assert [losses[step] for step in range(0, 1001, 100)] == pytest.approx(TOY_LOSSES, abs=1e-3)
    statuses = {finding["check"]: finding["status"] for finding in report["findings"]}
    assert (statuses["stalled_updates"], statuses["loss_ratio"]) == ("fail", "pass")
    assert report["culprits"][0]["cause"] == "stalled updates"
    assert 2 < report["metrics"]["candidate"]["final_loss"] / TOY_LOSSES[-1] < 5


@pytest.mark.exhaustive
def test_the_mlp_is_within_a_point_of_the_published_accuracy(command, project, real_data):
    result = command("+experiment=singa_mlp", f"dataset.path={real_data / 'mnist.npz'}", "policy=float16")
    assert result.status == 0, result.out
    metrics = project.read("report.json")[0]["metrics"]
    accuracies = [metrics[side]["val_accuracy"] for side in ("baseline", "candidate")]
    assert accuracies == pytest.approx([0.9383, 0.9372], abs=0.01)
