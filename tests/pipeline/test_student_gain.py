"""The method's purpose, with the default recipe and real training: unlabeled images help."""

import numpy as np
import pytest
from helpers import save_image

import omni_tf

# Orthonormal color directions that are orthogonal to gray.
HUE_AXES = np.array([[1, -1, 0], [1, 1, -2]]) / np.sqrt([[2], [6]])
# By split: the image count and the range of hues in degrees. The hue drifts, as over a season.
HUE_RANGES = {
    "train": (4, -10, 10),
    "unlabeled": (16, 20, 70),
    "val": (2, 80, 100),
    "test": (10, 80, 100),
}


def write_drifting_dataset(root):
    """Write two classes of opposite hues.

    The labels alone put the decision boundary near 90 degrees, the hue of the test images.
    Pseudo-labels of the intermediate hues, which the teacher still gets right, move it further.
    """
    rng = np.random.default_rng(0)
    for split, (count, first_hue, last_hue) in HUE_RANGES.items():
        for index, hue in enumerate(np.radians(np.linspace(first_hue, last_hue, count))):
            mask = np.kron(rng.permutation(24).reshape(4, 6) % 2, np.ones((8, 8))).astype(np.uint8)
            color = 40 * np.array([np.cos(hue), np.sin(hue)]) @ HUE_AXES
            image = 128 + np.where(mask[..., None], color, -color) + rng.normal(0, 20, (32, 48, 3))
            directory = root / split if split == "unlabeled" else root / split / "images"
            save_image(directory / f"{split}{index}.png", np.uint8(image.clip(0, 255)))
            if split != "unlabeled":
                save_image(root / split / f"masks/{split}{index}.png", mask)
    (root / "classes.txt").write_text("ground\nplant")
    return root


@pytest.mark.usefixtures("tiny_network")
def test_the_student_beats_its_control_and_its_teacher(tmp_path):
    data = write_drifting_dataset(tmp_path / "data")
    metrics = omni_tf.run(run=tmp_path / "run", data=data, width=4, steps=100)
    scores = {name: entry["miou"] for name, entry in metrics["models"].items()}
    assert scores["student1"] > scores["control1"] + 0.1
    assert scores["student1"] > scores["teacher"]
    assert metrics["best_on_val"] == "student1"
    (row,) = (row for row in metrics["comparisons"] if row["role"] == "control")
    assert row["interval"][0] > 0
