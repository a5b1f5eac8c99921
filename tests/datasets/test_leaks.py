"""Held-out images, their duplicates and related images are never trained on."""

import shutil
import zipfile

import numpy as np
import pytest
from dataset_helpers import add_example, make_photo, redraw_as_polygons
from helpers import FAST_OPTIONS, get_stems, load_split, make_scene, save_image, write_dataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from scipy import ndimage

import omni_tf
from omni_tf.datasets.duplicates import align_images, build_affine, warp_affine
from omni_tf.datasets.unlabeled import load_unlabeled_pool
from omni_tf.runtime.files import read_json, write_json
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory

ONE_STEP = FAST_OPTIONS | {"steps": 1}


def get_split_stems(root):
    split = load_split(root)
    assert not split.problems
    return [sorted(get_stems(samples)) for samples in (split.labeled, split.val, split.test)]


@pytest.mark.parametrize(
    "lists",
    [
        {"val.txt": "2\n3", "test.txt": "4"},
        {"splits/Validation.txt": "\ufeffimages/2.png masks/2.png\r\n3.jpg", "test_list.lst": "4"},
        {"valid.csv": "image,mask\n2.png,2.png\n3.png,3.png", "ImageSets/test.txt": "#1\n4"},
        {"train.txt": "0\n1\n2", "val_day.txt": "2", "val_night.txt": "3", "test.txt": "4"},
        {"split.csv": "file;split\n0;train\n2;val\n3;val\n4;test", "test_tubes.txt": "0"},
        {"train_test_split.csv": "split,image\ntrain,0.png\nval,2.png\nval,3.png\ntest,4.png"},
        {"val.csv": ",image\n0,2\n1,3", "test.csv": ",image\n0,4.png"},
    ],
)
def test_lists_hold_images_out(tmp_path, lists):
    write_dataset(tmp_path, top=5)
    for name, text in lists.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert get_split_stems(tmp_path) == [["0", "1"], ["2", "3"], ["4"]]


def test_a_list_refers_to_the_matching_split_where_names_repeat(tmp_path):
    for seed, name in enumerate(["train:1.png", "train:2.png", "val:1.png"]):
        add_example(tmp_path, name, make_photo(seed))
    (tmp_path / "val.txt").write_text("1")
    assert get_split_stems(tmp_path) == [["1", "2"], ["1"], []]


def test_an_empty_list_is_reported(tmp_path):
    write_dataset(tmp_path)
    (tmp_path / "test.txt").write_text("\n")
    assert any("test.txt is empty" in note for note in load_split(tmp_path).notes)


@pytest.mark.parametrize(
    "prefixes",
    [
        ["site/train/", "other/", "site/val/", "a/b/Test set/"],
        ["train:", "train2:", "val:", "test_night:"],
        ["Training_day:", ".:", "ValNight:", "night test:"],
        ["train/", "train_extra/", "val_2024/", "test_night/"],
        ["fish/", "crab/", "fish_val/", "fish.test/"],
        ["train:test_tubes/", "train:beakers/", "val:", "test:"],
    ],
)
def test_directories_hold_images_out(tmp_path, prefixes):
    for seed, prefix in enumerate(prefixes):
        add_example(tmp_path, f"{prefix}{seed}.png", make_photo(seed))
    assert get_split_stems(tmp_path) == [["0", "1"], ["2"], ["3"]]


def test_a_directory_that_is_not_read_is_reported(data):
    add_example(data, "site b:99.png", make_photo(0))
    add_example(data, "train:test_night/98.png", make_photo(1))
    assert all(name in str(load_split(data).notes) for name in ("site b/", "test_night is not"))


AUGMENTATIONS = {
    "flipped": ImageOps.flip,
    "rotated": lambda image: image.rotate(90, expand=True),
    "tilted": lambda image: image.rotate(7, Image.Resampling.BILINEAR),
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.05),
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.8),
    "grey": ImageOps.grayscale,
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "trimmed": lambda image: image.crop((1, 1, 142, 95)),
    "all": lambda image: ImageOps.autocontrast(ImageOps.mirror(image.crop((9, 0, 144, 90)))),
}


@pytest.mark.parametrize("held_out", [1, 4])
def test_augmented_duplicates_never_train(tmp_path, held_out):
    for seed in range(held_out):
        add_example(tmp_path, f"val:{seed}.png", make_photo(seed))
    for seed in range(10, 30):
        add_example(tmp_path, f"train:{seed}.png", make_photo(seed))
    for index, (name, augment) in enumerate(AUGMENTATIONS.items()):
        add_example(tmp_path, f"train:{name}.jpg", augment(make_photo(index % held_out)))
        save_image(tmp_path / f"unlabeled/{name}.jpg", augment(make_photo(0)))
    split = load_split(tmp_path, size=(96, 144))
    assert get_stems(split.labeled) == [str(seed) for seed in range(10, 30)]
    assert load_unlabeled_pool(split).samples == []


@given(st.floats(-6, 6), st.floats(0.95, 1.1), st.floats(0.7, 1.2))
def test_alignment_finds_the_transform_and_the_gain(degrees, zoom, gain):
    source = np.asarray(make_photo(0, (48, 48)), "f").transpose(2, 0, 1)[None].copy()
    expected = build_affine(degrees, zoom)
    shift = 23.5 - expected[:2, :2] @ [23.5, 23.5]
    grey = ndimage.affine_transform(source[0].mean(0), expected[:2, :2], shift, order=1)
    actual, inside = warp_affine(source, expected[None], 1)
    np.testing.assert_allclose(actual.mean(1)[inside], grey.reshape(1, -1)[inside], atol=0.01)
    transforms, residuals = align_images(gain * grey[None] + 9, source, build_affine()[None], 8, 4)
    np.testing.assert_allclose(transforms[0], expected, atol=0.003)
    assert np.nanmax(np.abs(residuals)) < 1


@pytest.mark.parametrize("cameras", [1, 3])
def test_frames_of_fixed_cameras_train_at_any_brightness(tmp_path, cameras):
    for n in range(18):
        pixels = np.array(make_photo(n % cameras)) * (0.9 + n / 90)
        pixels[40:46, 10 + 7 * n : 16 + 7 * n] = 15
        pixels += np.random.default_rng(n).normal(0, 2, pixels.shape)
        image = Image.fromarray(pixels.clip(0, 255).astype("u1"))
        add_example(tmp_path, f"{'val' if n % 4 == 0 else 'train'}:{n}.jpg", image)
    assert len(load_split(tmp_path, size=(96, 144)).labeled) == 13


def test_a_small_defect_distinguishes_frames(tmp_path):
    for n in range(12):
        pixels = np.array(make_photo(0, (480, 640))) * (0.7 + n / 20)
        pixels[200:210, 60 + 40 * n : 70 + 40 * n] *= 0.5
        image = Image.fromarray(pixels.clip(0, 255).astype("u1"))
        add_example(tmp_path, f"{'val' if n % 4 == 0 else 'train'}:{n}.jpg", image)
    add_example(tmp_path, "val:other.jpg", make_photo(1, (480, 640)))
    add_example(tmp_path, "val:third.jpg", make_photo(2, (480, 640)))
    assert len(load_split(tmp_path, size=(240, 320)).labeled) == 9


@pytest.mark.parametrize("noise", [0, 8])
def test_single_blobs_are_not_duplicates_of_each_other(tmp_path, noise):
    rows, columns = np.mgrid[:96, :96]
    for n in range(16):
        blob = np.hypot(rows - 40 - n // 2, columns - 30 - 3 * (n % 5)) < 10 + n % 3
        pixels = 60 + 120 * blob + np.random.default_rng(n).normal(0, noise, blob.shape)
        add_example(
            tmp_path, f"{'val' if n < 3 else 'train'}:{n}.png", Image.fromarray(pixels.astype("u1"))
        )
    assert len(load_split(tmp_path, size=(96, 96)).labeled) == 13


def test_uniform_images_are_not_duplicates_of_each_other(tmp_path):
    for n, level in enumerate([100, 150, 200, 100, 151]):
        pixels = np.random.default_rng(n).normal(level, 6, (96, 144)).astype("u1")
        add_example(tmp_path, f"{'val' if n < 3 else 'train'}:{n}.png", Image.fromarray(pixels))
    assert get_split_stems(tmp_path)[0] == ["3", "4"]


def test_roboflow_augmentations_never_train(tmp_path):
    files = ["valid:a_jpg.rf.1f.jpg", "train:a_jpg.rf.2e.jpg", "train:ab_jpg.rf.1f.jpg"]
    for seed, name in enumerate(files):
        add_example(tmp_path, name, make_photo(seed))
    save_image(tmp_path / "unlabeled/a_jpg.rf.3d.jpg", make_photo(9))
    split = load_split(tmp_path)
    assert (get_stems(split.labeled), load_unlabeled_pool(split).samples) == (["ab_jpg.rf.1f"], [])


@pytest.mark.usefixtures("tiny_network", "untraced")
def test_duplicates_added_after_training_are_not_scored(tmp_path):
    for seed in range(5):
        add_example(tmp_path / "data", f"{'train' if seed else 'val'}:{seed}.png", make_photo(seed))
    omni_tf.train(run=tmp_path / "run", data=tmp_path / "data", **ONE_STEP)
    for name in "flipped", "all":
        add_example(tmp_path / name, "new.jpg", AUGMENTATIONS[name](make_photo(2)))
        with pytest.raises(UserError, match=r"duplicates of.*new\.jpg"):
            omni_tf.evaluate(run=tmp_path / "run", data=tmp_path / name)


@pytest.mark.parametrize("name", ["frame{}.png".format, lambda n: f"{hash((n, 1)) % 16**8:x}.png"])
def test_val_is_the_end_of_a_single_video(tmp_path, name):
    panorama = make_photo(0, (96, 288))
    for n in range(40):
        add_example(tmp_path, name(n), panorama.crop((2 * n, 0, 2 * n + 144, 96)))
    val_names = {sample.name.rpartition("/")[2] for sample in load_split(tmp_path).val}
    is_val = np.array([name(n) in val_names for n in range(40)])
    assert is_val.sum() == 8 and np.diff(is_val).sum() == 1


@pytest.mark.parametrize(
    ("pattern", "photos"),
    [
        ("{word}_tile{n}", 2),
        ("{word}_x{n}_y0", 3),
        ("{word}_0_{n}", 5),
        ("IMG_65{p}-{n}", 5),
        ("{word}.rf.{n}a", 5),
        ("video{p}_00{n}", 3),
    ],
)
def test_the_tiles_of_one_photo_stay_in_one_split(tmp_path, pattern, photos):
    source = {}
    for p, word in enumerate(["oak", "elm", "ash", "fir", "yew"][:photos]):
        for n in range(4):
            source[name := pattern.format(word=word, p=p, n=n)] = p
            add_example(tmp_path, f"{name}.png", make_photo(10 * p + n))
    train, val, _ = get_split_stems(tmp_path)
    assert len(train) + len(val) == 4 * photos and len(val) == 4
    assert not {source[name] for name in train} & {source[name] for name in val}


def test_a_rare_class_stays_in_training_or_is_reported(tmp_path):
    for n in range(5):
        add_example(tmp_path, f"{n}.png", make_photo(n), make_scene(0, (96, 144))[1].clip(0, 1))
    (val_stem,) = get_split_stems(tmp_path)[1]
    add_example(tmp_path, f"{val_stem}.png", make_photo(int(val_stem)))
    assert val_stem in get_split_stems(tmp_path)[0]
    (tmp_path / "val.txt").write_text(val_stem)
    assert any("No training label has stone" in note for note in load_split(tmp_path).notes)


def test_a_test_image_that_duplicates_val_is_reported(data):
    for subdirectory in "images", "masks":
        shutil.copy(data / f"val/{subdirectory}/6.png", data / f"test/{subdirectory}/again.png")
    assert any("again.png = val/images/6.png" in note for note in load_split(data).notes)


@pytest.mark.usefixtures("tiny_network", "untraced")
def test_a_run_with_recorded_roles_keeps_its_split_unless_it_leaks(tmp_path):
    data, run = write_dataset(tmp_path / "data", top=10, unlabeled=2), tmp_path / "run"
    omni_tf.train(run=run, data=data, **ONE_STEP)
    stored = read_json(run / "run.json")
    record = stored["data"]
    record |= {"uses_recorded_roles": True, "is_measured_with_val": True}
    first = next(iter(record["train"]))
    record["train"] |= record["val"]
    record["val"] = {first: record["train"].pop(first)}
    write_json(run / "run.json", stored)
    write_dataset(data, first_seed=50, train2=1, val_night=1)

    omni_tf.distill(run=run, steps=1, views=1)
    updated = RunDirectory(run).read_data_record()
    assert (updated["train"], updated["val"]) == (record["train"], record["val"])
    (data / "test.txt").write_text("8\n9")
    with pytest.raises(UserError, match=r"other data(.|\n)*removed.*images/8"):
        omni_tf.distill(run=run, steps=2, views=1)
    assert "2 now held out" in omni_tf.evaluate(run=run, split="train")["label_changes"][0]
    omni_tf.train(run=run, overwrite=True, **ONE_STEP)
    updated = RunDirectory(run).read_data_record()
    assert [len(updated[role]) for role in ("train", "val", "test")] == [9, 1, 2]


@pytest.mark.parametrize("pattern", ["photo{letter}_tile{n}", "{letter}_0_{n}", "video{p}_00{n}"])
def test_unlabeled_tiles_of_a_held_out_photo_never_train(tmp_path, pattern):
    for p, letter in enumerate("abcd"):
        for n in range(4):
            name, image = pattern.format(letter=letter, p=p, n=n) + ".png", make_photo(10 * p + n)
            if n >= 2 or letter == "d":
                save_image(tmp_path / "unlabeled" / name, image)
            else:
                add_example(tmp_path, f"{'val' if letter == 'b' else 'train'}:{name}", image)

    def get_names(photos):
        cells = [(p, n) for p in photos for n in range(0 if p == 3 else 2, 4)]
        return [pattern.format(letter="abcd"[p], p=p, n=n) for p, n in cells]

    split = load_split(tmp_path)
    pool = load_unlabeled_pool(split)
    assert get_stems(pool.samples) == get_names([0, 2, 3])
    fold = split.build_fold([sample.name for sample in split.labeled[:2]])
    assert get_stems(pool.exclude_fold(fold).samples) == get_names([2, 3])


def test_unlabeled_frames_of_a_held_out_video_never_train(tmp_path):
    for video, letter in enumerate("abc"):
        panorama = make_photo(video, (96, 288))
        for n in range(20):
            name, image = f"{letter}/frame{n}.png", panorama.crop((2 * n, 0, 2 * n + 144, 96))
            if n % 10:
                save_image(tmp_path / "unlabeled" / name, image)
            else:
                add_example(tmp_path, f"{'val' if letter == 'b' else 'train'}:{name}", image)
    pool = load_unlabeled_pool(load_split(tmp_path))
    videos = [sample.name.split("/")[1] for sample in pool.samples]
    assert videos == ["a"] * 18 + ["c"] * 18


def test_a_single_video_loses_only_the_frames_around_val(tmp_path):
    panorama = make_photo(0, (96, 344))
    for n in range(50):
        image = panorama.crop((4 * n, 0, 4 * n + 144, 96))
        if n % 5:
            save_image(tmp_path / f"unlabeled/clip1_{n}.png", image)
        else:
            add_example(tmp_path, f"clip1_{n}.png", image)
    split = load_split(tmp_path)
    assert get_stems(split.val) == ["clip1_40", "clip1_45"]
    kept = {int(name[6:]) for name in get_stems(load_unlabeled_pool(split).samples)}
    assert {n for n in range(35) if n % 5} <= kept and not kept & {39, 41, 42, 43, 44, 46}


@pytest.mark.parametrize("storage", ["run", "cache"])
def test_suggested_masks_are_recognized_after_cvat_has_made_polygons(
    copied_run, tmp_path, monkeypatch, storage
):
    archive = omni_tf.suggest(run=copied_run, count=4)
    with zipfile.ZipFile(archive) as file:
        file.extractall(export := tmp_path / "export")
    if storage == "run":
        monkeypatch.setenv("OMNI_TF_CACHE", str(tmp_path / "another cache"))
    else:
        archive.unlink()
    for index, path in enumerate(sorted(export.glob("SegmentationClass/*"))):
        image = Image.open(path)
        labels = np.array(image) if index == 3 else redraw_as_polygons(np.array(image))
        if index >= 2:  # a small correction, with polygons and without
            side = 6 if index == 2 else 1
            labels[:side, :side] = labels[0, 0] % 3 + 1
        assert (labels != image).any()
        image.paste(Image.fromarray(labels).convert("P"))
        image.save(path)
    data = [*RunDirectory(copied_run).read_data_record()["sources"], export]
    report = omni_tf.check(run=tmp_path / "next", data=data)
    assert report["used"]["train"] == 6 + 2
    assert any(note.startswith("2 masks came back unchanged") for note in report["notes"])
