"""Counting objects, and removing small ones."""

import numpy as np
import pytest
from helpers import FAST_OPTIONS, make_class_table, make_scene, save_image
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

import omni_tf
from omni_tf.datasets.classes import ClassTable, Label
from omni_tf.datasets.samples import Prediction
from omni_tf.runtime.files import read_csv
from omni_tf.storage import RunDirectory
from omni_tf.tasks.segmentation.objects import (
    evaluate_min_areas,
    measure_objects,
    remove_small_objects,
    select_min_area,
)

CLASS_TABLE = ClassTable(
    [Label(n, v) for v, n in enumerate(["leaf", "background", "spot"])], "the test"
)
MASKS = arrays(
    np.uint8, st.tuples(st.integers(1, 9), st.integers(1, 9)), elements=st.integers(0, 2)
)


def find_components(mask, label):
    remaining, components = set(map(tuple, np.argwhere(mask == label).tolist())), []
    while remaining:
        components.append([remaining.pop()])
        for row, column in components[-1]:
            neighbors = {(row + a, column + b) for a in (-1, 0, 1) for b in (-1, 0, 1)} & remaining
            remaining -= neighbors
            components[-1] += neighbors
    return components


@given(MASKS)
def test_object_counts_match_a_flood_fill(mask):
    found = {CLASS_TABLE.names[n]: find_components(mask, n) for n in (0, 2)}
    expected = {
        name: [sum(map(len, components)), len(components)]
        for name, components in found.items()
        if components
    }
    assert measure_objects(mask, CLASS_TABLE) == expected


@given(MASKS, st.integers(0, 6))
def test_all_small_components_change_and_nothing_else(mask, min_area):
    small_components = [
        component
        for n in (0, 2)
        for component in find_components(mask, n)
        if len(component) < min_area
    ]
    (result,) = remove_small_objects(mask, CLASS_TABLE, [min_area])
    assert set(map(tuple, np.argwhere(result != mask).tolist())) == set().union(*small_components)


def test_a_small_component_within_an_object_leaves_no_hole():
    mask = np.ones((9, 9), np.uint8)
    mask[:5, :5], mask[2, 2], mask[7, 7] = 0, 2, 2
    (result,) = remove_small_objects(mask, CLASS_TABLE, [2])
    assert (result[2, 2], result[7, 7]) == (0, 1)


@pytest.mark.parametrize(
    ("images", "is_correct", "expected"), [(10, False, 30), (10, True, 0), (9, False, 0)]
)
def test_a_min_area_is_selected_only_if_it_improves_enough_images(images, is_correct, expected):
    labels = np.zeros((40, 40), np.uint8)
    labels[:10, :10] = 1
    ground_truth = labels.copy()
    labels[30:34, 30:34] = 1
    predictions = [Prediction(None, labels, labels if is_correct else ground_truth)] * images
    assert select_min_area(evaluate_min_areas(predictions, make_class_table(2)))[0] == expected


@pytest.mark.usefixtures("tiny_network")
def test_the_selected_min_area_applies_in_evaluate_predict_and_load(tmp_path):
    for seed in range(16):
        image, mask = make_scene(seed, (64, 96))
        noise_positions = np.random.default_rng(seed).integers(60, size=(8, 2))
        for row, column in noise_positions:
            image[row : row + 3, column : column + 3] = 30, 190, 60
        directory = tmp_path / "data" / ("train" if seed < 6 else "val")
        save_image(directory / f"images/{seed}.png", image)
        save_image(directory / f"masks/{seed}.png", np.uint8(mask == 1))
    run, image_directory = tmp_path / "run", tmp_path / "data/val/images"
    metrics = omni_tf.run(run=run, data=tmp_path / "data", **FAST_OPTIONS)["models"]["teacher"]
    assert metrics["min_area"] == RunDirectory(run).get_best_model().min_area > 0
    assert metrics["miou"] == pytest.approx(RunDirectory(run).get_best_model().val_score)
    assert omni_tf.evaluate(run=run, min_area=0)["models"]["teacher"]["miou"] < metrics["miou"]

    files = omni_tf.predict([image_directory], tmp_path / "out", run=run)
    saved = omni_tf.evaluate(run=run, predictions=tmp_path / "out")["models"]["predictions"]
    assert saved["miou"] == metrics["miou"]
    image = Image.open(image_directory / "7.png")
    mask = omni_tf.load(run=run)(image)
    np.testing.assert_array_equal(mask, Image.open(files[image_directory / "7.png"]))
    assert (mask != omni_tf.load(run=run, min_area=0)(image)).any()
    (row,) = (row for row in read_csv(tmp_path / "out/areas.csv") if row["mask"] == "7.png")
    assert list(row.values())[2:] == [str(mask.sum()), str(len(find_components(mask, 1)))]


def test_areas_csv_is_appended_to_and_never_overwritten_after_an_edit(finished_run, tmp_path):
    out = tmp_path / "out"
    for seed in 1, 2:
        image_path = save_image(tmp_path / f"={seed}.png", make_scene(seed)[0])
        omni_tf.predict([image_path], out, run=finished_run)
        (out / "areas.csv").write_text("edited")
    rows = read_csv(out / "areas-2.csv")
    assert [row["mask"] for row in rows] == ["'=1.png", "'=2.png"]
    assert "'=1+1 pixels" in rows[0]
    assert (out / "areas.csv").read_text() == "edited"
