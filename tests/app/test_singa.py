"""The SINGA presets against the published figures."""

import pytest

TOY_LOSSES = [0.6908, 0.5781, 0.5532, 0.5157, 0.4505, 0.3674, 0.2854, 0.2322, 0.1945, 0.1665, 0.1370]
ACCURACIES = {"singa_mlp": (0.9383, 0.9372), "singa_cnn": (0.9600, 0.9593)}


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("preset", ACCURACIES)
def test_mnist_accuracy_is_within_a_point_of_the_published(command, project, real_data, preset):
    policies = "policy=float32,float16,mixed_float16,mixed_bfloat16"
    result = command("-m", f"+experiment={preset}", f"dataset.path={real_data / 'mnist.npz'}", policies)
    reports = {report["policy"]: report for report in project.read("report.json")}
    accuracy = {policy: report["metrics"]["candidate"]["val_accuracy"] for policy, report in reports.items()}
    assert (accuracy["float32"], accuracy["float16"]) == pytest.approx(ACCURACIES[preset], abs=0.01)
    assert [reports[policy]["verdict"] for policy in ("mixed_float16", "mixed_bfloat16")] == ["pass"] * 2, result.out
