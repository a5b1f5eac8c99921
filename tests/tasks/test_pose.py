"""Pose estimation: the codecs against NumPy references, and the commands on generated figures."""

import numpy as np
import pytest
from helpers import load_split, load_weights, make_settings
from hypothesis import given
from hypothesis import strategies as st
from report_helpers import ReportPage
from scipy.io import loadmat
from scipy.special import log_softmax, softmax

import omni_tf
from omni_tf.config.settings import StudentSettings
from omni_tf.datasets.augmentation import Window, warp_images, warp_tokens
from omni_tf.datasets.readers.demo.directories import write_poses
from omni_tf.datasets.readers.lsp import BONES, JOINTS
from omni_tf.datasets.skeleton import Skeleton
from omni_tf.exporting.formats import FORMATS
from omni_tf.models.feature_extraction import InMemoryFeatures
from omni_tf.runtime.files import read_json
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory
from omni_tf.tasks.catalog import build_codec
from omni_tf.training.batches import sample_angles, sample_window
from omni_tf.training.feature_batches import FullImageBatches

pytestmark = pytest.mark.usefixtures("unoptimized_graphs")

SKELETON = Skeleton(JOINTS, BONES, "the test")
MIRROR = [5, 4, 3, 2, 1, 0, 11, 10, 9, 8, 7, 6, 12, 13]
seeds = st.integers(0, 1000)


def make_codec(size, **overrides):
    return build_codec(SKELETON, make_settings(task="pose", size=size, **overrides))


def draw_random_window(rng, size, flip, rotate=True):
    zoom = rng.uniform(0.5, 2)
    rows, columns = (np.float32([sample_window(side, side, zoom, rng)]) for side in size)
    angles = sample_angles(1, 180, rng) if rotate else None
    return Window(rows, columns[:, ::-1] if flip else columns, angles)


def draw_joints(rng, size):
    points = rng.uniform(0, np.array(size[::-1]) - 1, (14, 2))
    return np.float32([np.column_stack([points, np.ones(14)])])


@pytest.mark.parametrize("head", [None, "joints"])
@given(seeds, st.sampled_from([(32, 48), (96, 64), (256, 256)]), st.booleans(), st.booleans())
def test_targets_decode_to_the_warped_joint_positions(head, seed, size, flip, rotate):
    rng, codec = np.random.default_rng(seed), make_codec(size, head=head)
    window, joints = draw_random_window(rng, size, flip, rotate), draw_joints(rng, size)
    heatmaps = codec.build_targets(joints, window).values
    predicted = np.asarray(codec.decode_labels(heatmaps, np.ones(heatmaps.shape[:3], bool)))[0]

    # Warping a coordinate grid yields the source position of each output pixel.
    coordinates = np.float32([np.dstack([*np.indices(size)[::-1], np.ones(size)])])
    origins = np.asarray(warp_images(coordinates, window))[0]
    inner = (origins[..., :2] > 0).all(-1) & (origins[..., :2] < np.array(size[::-1]) - 1).all(-1)
    rows, columns = np.nonzero(inner)
    to_view = np.linalg.lstsq(origins[inner], np.column_stack([columns, rows]))[0]
    expected = joints[0, MIRROR if flip else slice(None)] @ to_view
    visible = ((expected >= 0) & (expected <= np.array(size[::-1]) - 1)).all(1)
    assert np.abs(predicted[:, :2] - expected)[visible].max(initial=0) < 0.05
    assert (predicted[visible, 2] > (0.35 if head else 0.9)).all()  # a joint may lie between cells
    warped = codec.warp_labels(np.dstack([joints, joints[..., 2:]]), window)[0, :, :2]
    np.testing.assert_allclose(warped, expected, atol=0.05)


def test_a_heatmap_has_the_posters_sigma_and_unflips_to_itself():
    codec, rng = make_codec((256, 256)), np.random.default_rng(0)
    joints, line = draw_joints(rng, (256, 256)), np.arange(256, dtype="f")[None]
    unflipped, flipped = (
        codec.build_targets(joints, Window(line, columns)).values
        for columns in (line, line[:, ::-1])
    )
    y, x = np.indices((256, 256))[..., None]
    expected = np.exp(-((x - joints[0, :, 0]) ** 2 + (y - joints[0, :, 1]) ** 2) / (2 * 6**2))
    np.testing.assert_allclose(unflipped[0], expected, atol=1e-5)
    np.testing.assert_allclose(codec.undo_flip(np.array([True]), flipped)[0], expected, atol=1e-5)


@given(seeds, st.booleans())
def test_the_loss_is_the_squared_error_of_annotated_and_kept_joints(seed, flip):
    rng, codec = np.random.default_rng(seed), make_codec((32, 48))
    rows, columns = (np.arange(side, dtype="f")[None] for side in (32, 48))
    window = Window(rows, columns[:, ::-1] if flip else columns)
    joints, stored = draw_joints(rng, (32, 48)), draw_joints(rng, (32, 48)).round()
    joints[..., 2], stored[..., 2] = rng.random((2, 14)) < 0.6
    heatmaps = rng.normal(0, 1, (2, 32, 48, 14)).astype("f")
    student_outputs = rng.normal(0, 1, (1, 32, 48, 14)).astype("f")
    ground_truth, student = codec.build_targets(joints, window), StudentSettings()
    pseudo, counts = codec.build_pseudo_targets(stored, window, student, None, student_outputs)
    np.testing.assert_array_equal(counts, [np.ones(14), stored[0, :, 2]])

    order = MIRROR if flip else list(range(14))
    annotated, (x, y, kept) = joints[0, order, 2], np.int32(stored[0, order].T)
    weight = kept * 2 * np.maximum(student_outputs[0, y, 47 - x if flip else x, range(14)], 0)
    errors = np.square(heatmaps - np.concatenate([ground_truth.values, pseudo.values])).sum((1, 2))
    expected = (errors[0] @ annotated + errors[1] @ weight) / (14 * np.pi * codec.sigma**2)
    expected = pytest.approx(expected, 1e-4)
    assert float(codec.compute_loss(heatmaps, ground_truth, pseudo, None)) == expected
    heatmaps[0, ..., annotated == 0] = 99
    assert float(codec.compute_loss(heatmaps, ground_truth, pseudo, None)) == expected


@given(seeds)
def test_the_joint_heads_loss_is_the_cross_entropy_over_cells(seed):
    rng, codec = np.random.default_rng(seed), make_codec((256, 256), head="joints")
    joints = 40 + draw_joints(rng, (170, 170))
    logits = rng.normal(0, 2, (1, 32, 32, 14)).astype("f")
    joints[..., 2] = annotated = rng.random(14) < 0.6
    y, x = 8 * np.indices((32, 32))[..., None] + 3.5
    distances = (x - joints[0, :, 0]) ** 2 + (y - joints[0, :, 1]) ** 2
    target_p, log_p = softmax(-distances / (2 * 6**2), (0, 1)), log_softmax(logits[0], (0, 1))
    loss = codec.compute_loss(logits, codec.build_targets(joints, None), None, None)
    assert float(loss) == pytest.approx(-(target_p * log_p).sum((0, 1)) @ annotated / 14, 1e-3)


@pytest.mark.parametrize("head", [None, "joints"])
@given(seeds, st.booleans())
def test_confident_online_joints_of_the_unaugmented_image_replace_the_stored_ones(head, seed, flip):
    rng, codec = np.random.default_rng(seed), make_codec((96, 64), head=head)
    window, confident = draw_random_window(rng, (96, 64), flip), rng.random(14) < 0.5
    predicted, stored = draw_joints(rng, (96, 64)), draw_joints(rng, (96, 64))
    heatmaps = np.asarray(codec.build_targets(predicted, None).values) * confident + 1e-12
    student = StudentSettings(pseudo_labels="both", threshold=0.3)
    teacher_outputs = np.log(heatmaps) if head else heatmaps
    targets, _ = codec.build_pseudo_targets(stored, window, student, teacher_outputs, None)
    expected = codec.build_targets(np.where(confident[:, None], predicted, stored), window)
    np.testing.assert_allclose(targets.values, expected.values, atol=0.02)


@pytest.mark.parametrize(
    ("flip", "patch_size", "shift_count"), [(True, 16, 6), (False, 16, 3), (False, 8, 5)]
)
def test_shifted_features_stay_aligned_with_their_images(tmp_path, flip, patch_size, shift_count):
    """Each token is the mean of its patch, which is invariant to flips."""
    write_poses(tmp_path, 20)
    split = load_split(tmp_path, 4, (128, 128))
    codec = make_codec((128, 128), head="joints", flip=flip, frozen=True, steps=3)

    def pool_patches(images):
        side = 128 // patch_size
        patches = images.reshape(*images.shape[:-3], side, patch_size, side, patch_size, 3)
        return patches.mean((-2, -4))

    features = InMemoryFeatures(lambda image: np.float16(pool_patches(image)), 3, patch_size)
    batches, shifts = FullImageBatches(features, split.labeled, [], codec, 0), set()
    for step in range(8):
        sub_batch = batches(step)["labeled"]
        window = Window(sub_batch["rows"], sub_batch["columns"])
        shifts |= {(columns[0], columns[1] - columns[0]) for columns in sub_batch["columns"]}
        inside = pool_patches(np.asarray(warp_images(np.ones((4, 128, 128, 3), "f"), window))) > 0
        expected = pool_patches(np.asarray(warp_images(sub_batch["images"].astype("f"), window)))
        actual = np.asarray(warp_tokens(sub_batch["features"], window))
        np.testing.assert_allclose(actual[inside], expected[inside], atol=0.5)
    assert len(shifts) == shift_count


def train_joint_heads(pose_root, run):
    lengths = {"size": "64x64", "steps": 40, "student_steps": 3, "control": False}
    return omni_tf.run(run=run, data=pose_root / "data", labeled=50, precision="float32", **lengths)


@pytest.mark.usefixtures("tiny_encoder")
def test_a_default_run_trains_joint_heads(pose_root, tmp_path):
    metrics = train_joint_heads(pose_root, tmp_path)
    teacher, student = RunDirectory(tmp_path).list_models()
    assert teacher.spec.settings.frozen and student.spec.start["name"] == "teacher"
    assert metrics["models"]["student1"]["pck"] > 0.1
    assert teacher.val_score == pytest.approx(teacher.training_score, abs=0.05)


@pytest.mark.slow
@pytest.mark.usefixtures("tiny_encoder")
def test_joint_heads_export_and_fine_tune(pose_root, tmp_path, capsys):
    train_joint_heads(pose_root, tmp_path)
    options = {"run": tmp_path, "precision": "float32"}
    omni_tf.export(run=tmp_path, out=tmp_path / "model.onnx")
    assert "100.000% of the joints" in capsys.readouterr().out
    omni_tf.distill(teachers=["student1"], frozen=False, steps=3, weighting=True, **options)
    assert not np.array_equal(load_weights(tmp_path, "student2")[:99], load_weights(tmp_path)[:99])


@pytest.fixture(scope="module")
def pose_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("posed")
    write_poses(root / "data", 100)
    options = {"width": 4, "size": "32x32", "steps": 150, "student_steps": 10, "views": 2}
    omni_tf.run(run=root / "run", data=root / "data", labeled=50, control=False, **options)
    return root


def test_run_learns_poses_and_draws_them(pose_root):
    metrics = read_json(pose_root / "run/metrics.json")
    assert list(metrics["models"]["student1"]["pck_per_joint"]) == JOINTS
    assert metrics["models"]["student1"]["pck"] > 0.15 and metrics["images"] == 20
    assert {"By joint", "Worst", "The least certain"} <= set(ReportPage(pose_root / "run").texts)
    on_val = omni_tf.evaluate(run=pose_root / "run", split="val", models=["teacher"])["models"]
    teacher = RunDirectory(pose_root / "run").list_models()[0]
    assert on_val["teacher"]["pck"] == pytest.approx(teacher.val_score, abs=0.05)


def test_pck_of_the_predicted_json_matches_a_reference(pose_root, tmp_path):
    images = sorted((pose_root / "data/images").iterdir())[80:]
    written = omni_tf.predict(
        images, tmp_path, run=pose_root / "run", model="teacher", overlays=True
    )
    predicted = [
        [(j["x"], j["y"]) for j in read_json(written[i])["joints"].values()] for i in images
    ]
    ground_truth = loadmat(pose_root / "data/joints.mat")["joints"].T[80:, :, :2]
    torso = np.linalg.norm(ground_truth[:, 2] - ground_truth[:, 9], axis=-1)
    correct = np.linalg.norm(predicted - ground_truth, axis=-1) <= 0.2 * torso[:, None]
    scores = omni_tf.evaluate(run=pose_root / "run", models=["teacher"])["models"]["teacher"]
    saved = omni_tf.evaluate(run=pose_root / "run", predictions=tmp_path)["models"]["predictions"]
    assert scores == saved and scores["pck"] == pytest.approx(correct.mean())
    assert list(scores["pck_per_joint"].values()) == pytest.approx(correct.mean(0))


@pytest.mark.parametrize("export_format", FORMATS)
def test_poses_export(pose_root, tmp_path, export_format, capsys):
    omni_tf.export(run=pose_root / "run", format=export_format, out=tmp_path / "model")
    assert "100.000% of the joints" in capsys.readouterr().out
    assert read_json(tmp_path / "model.json")["outputs"] == ["joints"]


@pytest.mark.usefixtures("tiny_network")
def test_each_of_the_posters_techniques_changes_a_pose_student(pose_root, tmp_path):
    options = {"run": tmp_path, "steps": 3, "batch_size": 4}
    omni_tf.train(
        data=pose_root / "data", labeled=60, recipe="poster", width=4, size="32x32", **options
    )
    results = set()
    for overrides in {}, {"mix": "none"}, {"weighting": False}, {"drop": 0.6}:
        omni_tf.distill(name="student", overwrite=True, **options | overrides)
        results.add(load_weights(tmp_path, "student").tobytes())
    assert len(results) == 4
    omni_tf.distill(rounds=2, **options)
    second_student = RunDirectory(tmp_path).get_best_model("student2")
    assert list(second_student.spec.distillation.teachers) == ["student1"]
    for invalid in {"alpha": 0.3}, {"crop": "16x16"}, {"temperature": 1}, {"recipe": "thesis"}:
        with pytest.raises(UserError, match="pose"):
            omni_tf.distill(**options | invalid)
