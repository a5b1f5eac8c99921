"""`run`, and the report that it writes."""

import base64
import io

import pytest
from helpers import FAST_OPTIONS, UNSAFE_NAMES, write_dataset
from PIL import Image
from report_helpers import ReportPage

import omni_tf
from omni_tf.report.summary import compute_verdict
from omni_tf.runtime.files import read_csv, read_json, write_csv
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory

pytestmark = pytest.mark.usefixtures("tiny_network", "unoptimized_graphs")


def test_the_report_is_self_contained_and_escapes_names(finished_run):
    page, metrics = ReportPage(finished_run), read_json(finished_run / "metrics.json")
    assert list(metrics["models"]) == ["teacher", "student1", "control1"]
    assert page.texts[0].startswith(f"Use {metrics['best_on_val']}, which learned from your labels")
    assert "unlabeled images" in page.texts[2]
    assert f"{100 * metrics['comparisons'][1]['gain']:+.1f} mIoU (95% interval" in page.texts[3]
    headings = "By class", "Training", "Best", "Worst", "The most certain", "The least certain"
    assert {*UNSAFE_NAMES, *headings, "What to label next"} <= set(page.texts)
    assert any("<i>18.png" in text for text in page.texts)
    assert not any(
        tag in ("b", "script", "link") or "href" in attributes for tag, attributes in page.tags
    )
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == 2 + 6 * 4 + 6 + 1 + 6  # the last ones are the suggestions
    for source in sources:
        Image.open(io.BytesIO(base64.b64decode(source.partition(";base64,")[2]))).load()


def test_csv_cells_are_not_interpreted_as_formulas(finished_run, tmp_path):
    texts = ["=1+1", "+1", "-a", "@x", " =1", "\t=1", 'a,"b"\n=1']
    write_csv(tmp_path / "a.csv", [{"=head": text, "number": -1.5} for text in texts])
    rows = read_csv(tmp_path / "a.csv")
    assert [row["'=head"] for row in rows] == [f"'{text}" for text in texts[:-1]] + texts[-1:]
    assert rows[0]["number"] == "-1.5"
    assert "kept =1+1" in read_csv(finished_run / "student1/history.csv")[0]


@pytest.mark.parametrize(
    ("overrides", "expected_kind", "substring"),
    [
        ({"verdict": "better"}, "better", "helped"),
        ({"verdict": "worse"}, "worse", "did harm"),
        ({"verdict": "not clearly better"}, "not clearly better", "no measurable gain"),
        ({"verdict": "cannot tell", "interval": None}, "cannot tell", "too few"),
        ({"verdict": "better", "role": "teacher"}, "cannot tell", "has no control"),
    ],
)
def test_only_a_control_and_enough_images_give_a_verdict(
    finished_run, overrides, expected_kind, substring
):
    metrics = read_json(finished_run / "metrics.json")
    models = RunDirectory(finished_run).list_models()
    metrics["comparisons"] = [metrics["comparisons"][1] | overrides]
    verdict = compute_verdict(models, metrics)
    assert verdict.kind == expected_kind and substring in verdict.headline + verdict.reason
    assert compute_verdict(models, metrics | {"split": "train"}).kind == "cannot tell"


def test_run_estimates_its_time_and_works_without_unlabeled_images(tmp_path, capsys):
    omni_tf.run(run=tmp_path / "run", data=write_dataset(tmp_path / "data", top=5), **FAST_OPTIONS)
    output = capsys.readouterr().out
    assert output.index("for all phases") < output.index("teacher: step")
    assert ReportPage(tmp_path / "run").texts[2].startswith("Cannot tell")


def test_run_rejects_an_invalid_student_option_before_it_trains(data, tmp_path):
    with pytest.raises(UserError, match="--keep 9 is more than"):
        omni_tf.run(run=tmp_path / "run", data=data, keep=9, **FAST_OPTIONS)
    assert RunDirectory(tmp_path / "run").list_models() == []


def test_repeating_run_reuses_models_and_applies_new_options(copied_run, capsys):
    omni_tf.run(run=copied_run, views=2, **FAST_OPTIONS)
    assert capsys.readouterr().out.count("already trained") == 3
    metrics = omni_tf.run(
        run=copied_run, views=1, student_steps=2, control=False, tta=True, **FAST_OPTIONS
    )
    assert list(metrics["models"]) == ["teacher", "student1", "student2", "control1"]
    assert RunDirectory(copied_run).get_best_model("student2").spec.settings.steps == 2
    assert "tta" in metrics["models"]["teacher"]
