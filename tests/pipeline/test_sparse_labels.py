"""Runs on clicks, scribbles and tags: what they learn, and what their report claims."""

import numpy as np
import pytest
from fake_trainer import FakeTrainer
from helpers import CLASSES, FAST_OPTIONS, load_weights, make_scene, save_image, write_dataset

import omni_tf
from omni_tf.storage import RunDirectory


def write_sparse_dataset(root, **counts):
    """The images 0 to 3 have a click in each patch and tags, and 4 to 7 have scribbles."""
    write_dataset(root, train=8, **counts)
    points, tags = ["image,x,y,class"], ["image,class"]
    for seed in range(8):
        mask, path = make_scene(seed)[1], root / f"train/masks/{seed}.png"
        save_image(path, np.where(np.arange(32)[:, None] % 8 == 4, mask, np.uint8(255)))
        if seed < 4:
            path.unlink()
            positions = ((8 * y + 4, 8 * x + 4) for y, x in np.ndindex(4, 6))
            points += [f"{seed}.png,{x},{y},{CLASSES[mask[y, x]]}" for y, x in positions]
            tags += [f"{seed}.png,{name}" for name in CLASSES]
    (root / "points.csv").write_text("\n".join(points))
    (root / "tags.csv").write_text("\n".join(tags))
    return root


@pytest.mark.usefixtures("unoptimized_graphs")
@pytest.mark.parametrize("is_frozen", [True, False])
def test_a_student_learns_from_sparse_labels_alone(tmp_path, request, is_frozen):
    request.getfixturevalue("tiny_frozen_network" if is_frozen else "tiny_network")
    options = {"run": tmp_path / "run", **FAST_OPTIONS, "ema": 0.5}
    if is_frozen:
        options |= {"frozen": True, "width": None, "size": "32x48", "precision": "float32"}
    omni_tf.train(data=write_sparse_dataset(tmp_path / "data", val=2), **options)
    omni_tf.distill(run=tmp_path / "run", steps=20)
    teacher, student = RunDirectory(tmp_path / "run").list_models()
    assert teacher.val_score > 0.8 and student.val_score > 0.8


@pytest.mark.usefixtures("fake_trainer")
def test_a_score_on_sparse_labels_is_not_called_miou(tmp_path, capsys):
    data = write_sparse_dataset(tmp_path / "data")
    metrics = omni_tf.run(run=tmp_path / "run", data=data, views=1, **FAST_OPTIONS)
    assert metrics["sparse_labels"]
    for text in capsys.readouterr().out, (tmp_path / "run/report.html").read_text():
        assert "mIoU" not in text.replace("_miou", "") and "sparse-label IoU" in text
        assert "Three full masks would give a true score" in text


@pytest.mark.usefixtures("fake_trainer")
def test_a_collapsing_student_is_stopped_with_its_teacher_s_weights(tmp_path, monkeypatch):
    def validate_row(trainer, row):
        return row | {"val_loss": 1.0, "val_miou": 0.3 if trainer.student else 0.9}

    monkeypatch.setattr(FakeTrainer, "_validate_row", validate_row)
    run, data = tmp_path / "run", write_sparse_dataset(tmp_path / "data", val=2)
    metrics = omni_tf.run(run=run, data=data, views=1, **FAST_OPTIONS | {"steps": 150})
    assert metrics["collapsed"] == ["student1"]
    assert [row["step"] for row in RunDirectory(run).list_models()[1].read_history()] == [50]
    np.testing.assert_array_equal(load_weights(run, "student1"), load_weights(run, "teacher"))
    assert "<h1>student1 collapsed and was stopped." in (run / "report.html").read_text()
