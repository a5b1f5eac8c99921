"""LSP, its extension and COCO keypoints."""

from itertools import chain

import numpy as np
import pytest
from helpers import get_stems, load_split, make_scene, save_image
from scipy.io import savemat

import omni_tf
from omni_tf.config import DistillOptions, TrainOptions
from omni_tf.config.resolution.network import TrainingContext
from omni_tf.config.resolution.settings import build_teacher_settings
from omni_tf.config.resolution.sizes import build_teacher_geometry
from omni_tf.config.resolution.stages import resolve_views
from omni_tf.datasets.skeleton import Skeleton
from omni_tf.datasets.unlabeled import load_unlabeled_pool
from omni_tf.inference.ensemble import sample_view_parameters
from omni_tf.runtime.backend import Device
from omni_tf.runtime.files import read_json, write_json
from omni_tf.runtime.messages import UserError

COCO_JOINTS = ["nose", "left_shoulder", "right_shoulder", "left_hip", "right_hip"]


def write_lsp(root, count=20, extended=False, transform=lambda table: table):
    for index in range(count):
        save_image(root / f"images/im{index + 1}.jpg", make_scene(index)[0])
    rng = np.random.default_rng(0)
    table = np.dstack([rng.uniform(0, 30, (count, 14, 2)), rng.integers(2, size=(count, 14))])
    joints = table.transpose((1, 2, 0) if extended else (2, 1, 0)).copy()
    savemat(root / "joints.mat", {"joints": transform(joints)})
    return table


def test_lsp_is_split_in_order_and_hidden_joints_are_annotated(tmp_path):
    table = write_lsp(tmp_path)
    split = load_split(tmp_path, labeled=11)
    subsets = split.labeled, split.unselected, split.val, split.test
    assert get_stems(chain(*subsets)) == [f"im{n}" for n in range(1, 21)]
    assert [len(subset) for subset in subsets] == [11, 4, 1, 4]
    np.testing.assert_array_equal(
        [sample.ground_truth.points for sample in split.labeled], table[:11, :, :2]
    )
    assert all(sample.ground_truth is sample.example.joints is None for sample in split.unselected)


def test_the_extensions_hidden_joints_are_not_annotated(tmp_path):
    table = write_lsp(tmp_path, extended=True)
    split = load_split(tmp_path)
    assert (len(split.labeled), len(split.val)) == (16, 4)
    for sample in split.labeled:
        index = int(get_stems([sample])[0].removeprefix("im")) - 1
        np.testing.assert_array_equal(sample.labels()[:, 2], table[index, :, 2])


def make_corruptor(value):
    def set_entry(table):
        table[0, 3, 6] = value
        return table

    return set_entry


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (make_corruptor(np.nan), r"joints\.mat, entry 7 \(im7\.jpg\)"),
        (make_corruptor(1e4), r"joints\.mat, entry for images/im7\.jpg: left_hip"),
        (lambda table: table[..., :19], r"joints\.mat has 19 entries"),
        (lambda table: table[:, :13], r"joints\.mat: `joints` has the shape"),
        (lambda table: "text", r"joints\.mat has no readable array"),
    ],
)
def test_an_error_in_joints_mat_is_reported(tmp_path, transform, message):
    write_lsp(tmp_path, transform=transform)
    with pytest.raises(UserError, match=message):
        omni_tf.check(data=tmp_path, run=tmp_path / "run")


def write_coco(root, **overrides):
    """Write two instances per image; a white pixel marks each nose."""
    images, annotations = [], []
    for index in range(6):
        pixels = make_scene(index, (120, 200))[0] // 2
        for left in 20, 120:
            pixels[30, left + 10] = 255
            points = [left + 10, 30, 2, left + 20, 40, 1, left, 40, 2, 0, 0, 0, left, 80, 2]
            annotation = {"id": len(annotations) + 100, "image_id": index, "category_id": 1}
            annotations.append(annotation | {"keypoints": points, "bbox": [left, 20, 30, 80]})
        save_image(root / f"images/{index}.png", pixels)
        images.append({"id": index, "file_name": f"{index}.png"})
    annotations[2] |= overrides
    category = {"id": 1, "name": "person", "keypoints": COCO_JOINTS, "skeleton": [[1, 2], [3, 5]]}
    document = {"images": images, "annotations": annotations, "categories": [category]}
    write_json(root / "annotations/person_keypoints_default.json", document)
    return root


def test_each_coco_instance_is_cropped_and_each_image_stays_in_one_split(tmp_path):
    split = load_split(write_coco(tmp_path, keypoints=[0] * 15), size=None)
    skeleton = split.dataset.classes
    assert (skeleton.flip_indices, skeleton.bones) == ([0, 2, 1, 4, 3], [(0, 1), (2, 4)])
    assert [example.name for example in split.dataset.unlabeled] == ["images/1.png#1"]
    assert not set(get_stems(split.labeled)) & set(get_stems(split.val))
    for sample in split.labeled + split.val:
        x, y, annotated, threshold = sample.labels().T
        assert sample.read_pixels()[int(y[0]), int(x[0])].tolist() == [255] * 3
        assert annotated.tolist() == [1, 1, 1, 0, 1] and sample.size == (100, 50)
        assert threshold[0] == pytest.approx(0.2 * np.hypot(20, 40))


def test_no_crop_of_a_held_out_image_is_unlabeled(tmp_path):
    document = read_json(write_coco(tmp_path) / "annotations/person_keypoints_default.json")
    for annotation in document["annotations"][::2]:
        del annotation["keypoints"]
    write_json(tmp_path / "annotations/person_keypoints_default.json", document)
    split = load_split(tmp_path)
    pool = load_unlabeled_pool(split, [tmp_path / "images"])
    assert sorted(get_stems(pool.samples)) == sorted(get_stems(split.labeled))


def test_joints_without_sides_are_never_flipped():
    skeleton = Skeleton(["point-0", "point-1"], [], "the test")
    options, context = (
        TrainOptions(),
        TrainingContext("pose", 9, Device(), may_flip=skeleton.can_flip),
    )
    settings = build_teacher_settings(options, build_teacher_geometry(options, "pose", []), context)
    views = resolve_views(DistillOptions(), settings)
    assert not settings.flip and views.count == 3 and not sample_view_parameters(views, 0)[0].any()


@pytest.mark.parametrize(
    "overrides",
    [
        {"keypoints": [1, 2, 2]},
        {"keypoints": ["a"] * 15},
        {"keypoints": [5, 5, 3] * 5},
        {"keypoints": [9000, 5, 2] * 5},
        {"bbox": [1, 2]},
        {"image_id": 77},
    ],
)
def test_an_error_in_a_coco_annotation_is_reported(tmp_path, overrides):
    with pytest.raises(UserError, match=r"person_keypoints_default\.json, annotation 102 "):
        omni_tf.check(data=write_coco(tmp_path, **overrides), run=tmp_path / "run")


@pytest.mark.parametrize(
    "pair",
    [
        "left_eye right_eye",
        "L_Eye R_Eye",
        "eyeLeft eyeRight",
        "LEye REye",
        "paw.l paw.r",
        "lwrist rwrist",
        "LF_paw RF_paw",
        "LEFTEYE RIGHTEYE",
        "top_l_fin top_r_fin",
    ],
)
def test_left_and_right_are_detected_in_any_naming_convention(pair):
    skeleton = Skeleton(["lip", *pair.split(), "left_horn"], [], "the test")
    assert skeleton.flip_indices == [0, 2, 1, 3]
    points_without_torso = np.array([[0, 0], [10, 50], [5, 5], [np.nan] * 2])
    assert skeleton.compute_pck_threshold(points_without_torso) == 10
