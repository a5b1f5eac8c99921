import json
import shutil

import numpy as np
import pytest
from helpers import CLASSES, block_modules, make_scene, run_python, save_image
from PIL import Image

import omni_tf
from omni_tf.cli import main
from omni_tf.runtime.messages import UserError


def test_check_prints_only_json_and_needs_no_keras(data, tmp_path):
    save_image(data / "train/masks/0.png", np.zeros((32, 48), np.uint8))
    for subdirectory, pixels in zip(("images", "masks"), make_scene(1, (64, 48)), strict=True):
        pixels[0] = 255
        save_image(data / "train" / subdirectory / "1.png", pixels)
        for duplicate in "train/{}/2.png", "val/{}/6.png":
            source = data / "test" / subdirectory / "8.png"
            shutil.copy(source, data / duplicate.format(subdirectory))
    blocked = block_modules(tmp_path / "blocked", "keras", "tensorflow")
    result = run_python(
        "-m", "omni_tf", "check", "--data", data, "--json", cwd=tmp_path, PYTHONPATH=blocked
    )
    report = json.loads(result.stdout)

    counts = sum(
        np.bincount(np.ravel(Image.open(p)), minlength=256) for p in data.glob("*/masks/*")
    )
    assert report["pixels"] == dict(zip(CLASSES, counts.tolist(), strict=False))
    assert (report["labeled"], report["unlabeled"], report["void"]) == (11, 5, 48)
    assert report["sizes"] == {"32x48": 15, "64x48": 1}
    assert report["used"] == {"train": 5, "val": 2, "test": 3, "unlabeled": 5}
    for note in "1 masks are all ground", "Skipped 1 training", "1 test images are duplicates":
        assert note in result.stderr
    assert np.asarray(Image.open(tmp_path / "runs/default/figures/check.png")).std() > 10


def test_check_and_train_report_the_same_problems(data, tmp_path, capsys):
    (data / "train/images/0.png").write_text("no image")
    save_image(data / "test/masks/8.png", make_scene(8)[1] + 1)
    errors = []
    for command in ["check", "--json", str(tmp_path / "out.json")], ["train"]:
        with pytest.raises(SystemExit, match="2"):
            main([*command, "--data", str(data), "--run", str(tmp_path / "run")])
        errors.append(capsys.readouterr().err)
    assert errors[0] == errors[1]
    for substring in "2 problems", "0.png", "8.png has the label 3":
        assert substring in errors[0]
    assert len(json.loads((tmp_path / "out.json").read_text())["problems"]) == 2


@pytest.mark.parametrize("installed", [True, False])
def test_heic_is_read_with_its_extra_and_reported_without_it(data, tmp_path, installed):
    save_image(data / "unlabeled/phone.HEIC", make_scene(70)[0])
    import_blocker = "" if installed else "import sys; sys.modules['pillow_heif'] = None; "
    program = f"{import_blocker}import omni_tf; omni_tf.check(data={str(data)!r})"
    output = run_python("-c", program, cwd=tmp_path).stdout
    assert f"{5 + installed} without" in output
    assert ("phone.HEIC: HEIC needs" in output) != installed


def score_predictions(data, directory):
    metrics = omni_tf.evaluate(run=directory / "none", data=data, predictions=directory)
    return metrics["models"]["predictions"]


@pytest.mark.parametrize("name", ["{}.png", "test/images/{}.png", "{}_pred.png", "a/{}.png.png"])
def test_saved_predictions_are_found_and_scored(data, tmp_path, name):
    for seed in range(11):
        labels = make_scene(seed)[1]
        labels[labels == 2] = 255 if seed == 8 else 2
        save_image(tmp_path / "saved" / name.format(seed), labels)
    scores = score_predictions(data, tmp_path / "saved")
    assert scores["iou"] == {"ground": 1, "plant": 1, "stone": 2 / 3}
    assert scores["pooled_dice"] == pytest.approx(8 / 9)


def test_invalid_predictions_are_reported(data, tmp_path):
    directory = tmp_path / "saved"
    save_image(directory / "8.png", make_scene(8)[1] + 5)
    save_image(directory / "9.png", make_scene(9, (8, 12))[1])
    with pytest.raises(UserError, match=r"no prediction for test/images/10\.png"):
        score_predictions(data, directory)
    save_image(directory / "10.png", make_scene(10)[1])
    with pytest.raises(UserError, match=r"9\.png is 8x12(.|\n)*8\.png has the label 5"):
        score_predictions(data, directory)
