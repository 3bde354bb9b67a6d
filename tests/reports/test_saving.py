import json

from tests.sweeps.samples import outcome


def test_a_report_saves_its_three_files(tmp_path):
    report = outcome(verdict="fail").report
    report.save(tmp_path / "new" / "results")
    files = {file.name: file.read_text(encoding="utf-8") for file in (tmp_path / "new" / "results").iterdir()}
    assert json.loads(files.pop("report.json")) == report.to_dict()
    assert sorted(name for name, text in files.items() if "Some words." in text) == ["report.html", "report.md"]
