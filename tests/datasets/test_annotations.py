"""Scribbles, clicks, boxes, tags and other sources' classes become sets of allowed classes."""

import shutil

import numpy as np
import pytest
from helpers import get_stems, load_split, make_scene, save_image, write_dataset
from hypothesis import given
from hypothesis import strategies as st
from reader_helpers import write_text

import omni_tf
from omni_tf.datasets.box_seeds import select_seeds
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.label_sets import LabelSets, list_members
from omni_tf.datasets.readers.catalog import SourceOptions, open_datasets
from omni_tf.datasets.split import split_dataset
from omni_tf.datasets.unlabeled import load_unlabeled_pool
from omni_tf.runtime.files import write_json
from omni_tf.runtime.messages import UserError

CLASS_LIST = "background\nleaf\nstone"
POINTS = "image,x,y,class\n0.png,5,7,leaf\n0.png,40,20,background\n1.png,47,31,stone\n"


def write_images(root, count=3, first_seed=0, size=(32, 48)):
    for seed in range(first_seed, first_seed + count):
        save_image(root / f"images/{seed}.png", make_scene(seed, size)[0])
    return root


def load_sources(*sources, size=(32, 48), **options):
    dataset = open_datasets(sources, SourceOptions(**options))
    return split_dataset(dataset, Resolution(size), create_val=False)


def get_allowed_names(split, sample, x, y):
    """Return the classes that training allows at a pixel; none stands for all."""
    labels = sample.labels or load_unlabeled_pool(split).annotations[sample.name].labels
    row = labels.get_label_sets()[labels()[y, x]]
    return [
        name
        for name, is_allowed in zip(split.dataset.classes.names, row, strict=True)
        if is_allowed
    ]


@given(st.integers(2, 12), st.lists(st.integers(1, 4095), max_size=400))
def test_a_code_never_excludes_a_class_of_its_set(class_count, values):
    sets = LabelSets(class_count)
    class_sets = [value & sets.all_classes or 1 for value in values]
    codes = [sets.encode_set(class_set) for class_set in class_sets]
    table = sets.build_table()
    for code, class_set in zip(codes, class_sets, strict=True):
        assert sets.get_set(code) & class_set == class_set
        assert code == 255 or np.flatnonzero(table[code]).tolist() == list_members(class_set)


@pytest.mark.parametrize(
    "text",
    [
        POINTS,
        "Clicks of Monday\n\n" + POINTS,
        "\ufeff" + POINTS.replace("\n", "\r\n") + "\r\n,,,\r\n",
        POINTS.replace(",", ";").replace(";5;", ";5,5;").replace("leaf", '"Leaf"'),
        "Class, Y, X, note, Image\nleaf, 7.0, 5.9, , 0\nbackground,20,40,,images\\0.png\n"
        "stone,31,47,sure,1.png\nleaf,7,5,again,0.png",
    ],
)
def test_points_become_clicks(tmp_path, text):
    write_text(write_images(tmp_path) / "points.csv", text)
    write_text(tmp_path / "classes.txt", CLASS_LIST)
    split = load_sources(tmp_path)
    assert not split.problems and get_stems(split.dataset.unlabeled) == ["2"]
    first, second = (sample.ground_truth for sample in split.labeled)
    assert first.kind == "clicks" and first.count_labels()[[0, 1, 255]].tolist() == [1, 1, 1534]
    assert first.read_full_size()[7, 5] == 1 and second.read_full_size()[31, 47] == 2
    assert (first()[6:9, 4:7] == 1).all() and (first() == 1).sum() == 9


def test_the_tables_name_the_classes_if_no_list_does(tmp_path):
    write_text(write_images(tmp_path) / "points.csv", POINTS)
    report = omni_tf.check(data=tmp_path, run=tmp_path / ".run")
    assert report["pixels"] == {"background": 1, "leaf": 1, "stone": 1}
    assert report["annotations"] == {"images/0.png": "clicks", "images/1.png": "clicks"}
    assert report["void"] == 2 * 32 * 48 - 3


@pytest.mark.parametrize(
    ("row", "tags", "expected"),
    [
        ("1.png,48,3,leaf", "", "points.csv, row 5: x=48, y=3 is outside 1.png"),
        ("1.png,3,-1,leaf", "", "points.csv, row 5: x=3, y=-1 is outside 1.png"),
        ("1.png,3,3,twig", "", "points.csv, row 5: 'twig' is not a class"),
        ("7.png,3,3,leaf", "", "points.csv, row 5: '7.png' is no image"),
        ("1.png,left,3,leaf", "", "points.csv, row 5: x and y must be numbers"),
        ("1.png,nan,3,leaf", "", "points.csv, row 5: x and y must be numbers"),
        ("0.png,5,7,stone", "", "points.csv, row 5 marks stone where"),
        ("2.png,0,0,stone", "", "points.csv, row 5: the mask of 2.png has no stone"),
        ("", "0.png,stone", "points.csv, row 2 marks leaf in 0.png, whose tags"),
        ("", "2.png,background", "tags.csv, row 2: 2.png has labels of leaf, but no tag"),
        ("", "2.png,leaf\n2.png,stone", "tags.csv, row 3 tags stone, which the mask"),
        ("", "2.png,twig", "tags.csv, row 2: 'twig' is not a class"),
    ],
)
def test_a_wrong_row_is_named(tmp_path, row, tags, expected):
    write_text(write_images(tmp_path) / "points.csv", POINTS + row)
    write_text(tmp_path / "tags.csv", f"image,class\n{tags}")
    write_text(tmp_path / "classes.txt", CLASS_LIST)
    save_image(tmp_path / "masks/2.png", np.eye(32, 48, dtype=np.uint8))
    (problem,) = load_sources(tmp_path).problems
    assert expected in problem


def test_a_table_needs_its_headings(tmp_path):
    write_text(write_images(tmp_path) / "points.csv", POINTS.partition("\n")[2])
    with pytest.raises(UserError, match="must start with the headings image,x,y,class"):
        load_sources(tmp_path)


@pytest.mark.parametrize("number", ['"1,400"', "1.400"])
def test_a_thousands_separator_is_not_read_as_decimals(tmp_path, number):
    write_text(write_images(tmp_path) / "points.csv", POINTS.replace("40", number))
    with pytest.raises(UserError, match=r"row 3: 1.400 may have a thousands separator"):
        load_sources(tmp_path)


def test_tags_exclude_the_other_classes_but_the_background(tmp_path):
    write_text(write_images(tmp_path) / "points.csv", POINTS)
    write_text(tmp_path / "tags.csv", "image,class\n0.png,leaf\n2.png,stone")
    split = load_sources(tmp_path)
    pool = load_unlabeled_pool(split)
    assert get_stems(pool.samples) == ["2", "0", "1"] and pool.available_count == 1
    assert get_allowed_names(split, pool.samples[0], 0, 0) == ["background", "stone"]
    assert get_allowed_names(split, split.labeled[0], 0, 0) == ["background", "leaf"]
    assert get_allowed_names(split, split.labeled[0], 5, 7) == ["leaf"]


@pytest.mark.parametrize(("void", "offset"), [(255, 0), (0, 1)])
def test_thin_strokes_survive_resizing_and_subsampling(tmp_path, void, offset):
    mask = np.full((320, 480), void, np.uint8)
    mask[101, 50:200], mask[200:300, 333], mask[7, 400] = offset, offset + 1, offset + 2
    write_text(write_images(tmp_path, size=mask.shape) / "classes.txt", CLASS_LIST)
    for seed in range(2):
        save_image(tmp_path / f"masks/{seed}.png", mask)
    split = load_sources(tmp_path)
    annotation = split.labeled[0].ground_truth
    assert not split.problems and annotation.kind == "scribbles"
    assert annotation.count_labels()[:3].tolist() == [150, 100, 1]
    for y, x in np.ndindex(3, 3):
        assert {0, 1} <= {*annotation()[y::3, x::3].ravel().tolist()}
    assert (annotation() == 2).any() and split.find_thinnest_class()[1] == np.inf


def test_masks_from_0_beside_scribbles_from_1_are_not_misread(tmp_path):
    write_dataset(tmp_path, train=2, val=2)
    write_text(tmp_path / "classes.txt", "background\ncrack")
    for path in tmp_path.glob("*/masks/*"):
        mask = np.eye(32, 48, dtype=np.uint8)
        save_image(path, mask + 2 * mask[::-1] * ("train" in path.parts[-3]))
    assert "has the label 2" in load_split(tmp_path).problems[0]


def write_coco_boxes(root):
    boxes = [(1, [4, 4, 20, 16]), (2, [16, 10, 12, 8])]
    document = {
        "images": [{"id": 0, "file_name": "0.png", "height": 32, "width": 48}],
        "categories": [{"id": n, "name": k} for n, k in enumerate(["leaf", "stone", "twig"], 1)],
        "annotations": [{"image_id": 0, "category_id": n, "bbox": box} for n, box in boxes],
    }
    write_json(root / "boxes.json", document)


def write_yolo_boxes(root):
    write_text(root / "classes.txt", "leaf\nstone\ntwig")
    rows = (0, 14 / 48, 12 / 32, 20 / 48, 16 / 32), (1, 22 / 48, 14 / 32, 12 / 48, 8 / 32)
    write_text(
        root / "labels/0.txt", "\n".join("{} {:.6f} {:.6f} {:.6f} {:.6f}".format(*r) for r in rows)
    )


def write_voc_boxes(root):
    box = "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}"
    boxes = ("leaf", 5, 5, 24, 20), ("stone", 17, 11, 28, 18), ("twig", 40, 30, 41, 31)
    objects = "".join(box.format(*values) + "</ymax></bndbox></object>" for values in boxes)
    size = "<size><width>48</width><height>32</height></size>"
    write_text(
        root / "Annotations/0.xml",
        f"<annotation><filename>old.jpg</filename>{size}{objects}</annotation>",
    )


def write_cvat(root, *shapes):
    image = f'<image name="0.png" width="48" height="32">{"".join(shapes)}</image>'
    write_text(root / "annotations.xml", f"<annotations><version>1</version>{image}</annotations>")


def write_cvat_boxes(root):
    boxes = ("leaf", 4, 4, 24, 20), ("stone", 16, 10, 28, 18), ("twig", 39, 29, 41, 31)
    write_cvat(
        root, *('<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(*b) for b in boxes)
    )


@pytest.mark.parametrize(
    "write_boxes", [write_coco_boxes, write_yolo_boxes, write_voc_boxes, write_cvat_boxes]
)
def test_a_box_allows_its_class_and_what_lies_behind_it(tmp_path, write_boxes):
    write_boxes(write_images(tmp_path))
    split = load_sources(tmp_path)
    annotation = split.labeled[0].ground_truth
    assert not split.problems and annotation.kind == "boxes"
    codes, table = annotation.render_codes((32, 48))
    expected = np.zeros((32, 48, 4), bool)
    expected[..., 0] = expected[4:20, 4:24, 1] = expected[10:18, 16:28, 2] = True
    np.testing.assert_array_equal(table[codes][:28], expected[:28])
    is_stone = annotation() == 2
    assert np.flatnonzero(is_stone.any(1)).tolist() == [*range(10, 18)]
    assert np.flatnonzero(is_stone.any(0)).tolist() == [*range(16, 28)]
    scored = annotation.resolve_sets(annotation.read_full_size(), np.zeros((32, 48), np.uint8))
    assert (scored[10:18, 16:28] == 2).all() and scored[4, 4] == 1 and scored[0, 0] == 0


@given(st.integers(0, 1000))
def test_seeds_find_an_object_of_another_color(seed):
    rng = np.random.default_rng(seed)
    is_object = np.hypot(*np.ogrid[-15:16, -15:16]) <= 10
    pixels = np.where(is_object[..., None], (200, 60, 60), (90, 120, 90)) + rng.normal(
        0, 5, (31, 31, 3)
    )
    is_inside = np.pad(np.ones((21, 21), bool), 5)
    is_seed = select_seeds(pixels.astype(np.uint8), is_inside, ~is_inside)
    assert (is_seed != is_object).mean() < 0.01


LINE = '<polyline label="{}" points="2,{y};30,{y}"/>'


def test_lines_are_scribbles_beside_a_background_stroke(tmp_path):
    point = '<points label="stone" points="48,10.5"/>'
    write_cvat(
        write_images(tmp_path), LINE.format("leaf", y=5), LINE.format("background", y=20), point
    )
    annotation = load_sources(tmp_path).labeled[0].ground_truth
    assert annotation.kind == "scribbles" and annotation.count_labels()[:3].tolist() == [29, 29, 1]
    assert annotation.read_full_size()[10, 47] == 2


def test_lines_without_a_background_stroke_need_the_option(tmp_path):
    write_cvat(write_images(tmp_path), LINE.format("leaf", y=5), LINE.format("stone", y=20))
    with pytest.raises(UserError, match=r"--lines scribbles .* --lines objects"):
        load_sources(tmp_path)
    scribbles, objects = (load_sources(tmp_path, lines=k) for k in ("scribbles", "objects"))
    assert scribbles.dataset.classes.names == ["leaf", "stone"]
    assert scribbles.labeled[0].ground_truth.count_labels()[255] == 32 * 48 - 58
    assert objects.labeled[0].ground_truth.count_labels()[[1, 2, 255]].tolist() == [290, 290, 0]


def write_source(root, class_list, first_seed):
    write_dataset(root, first_seed=first_seed, train=2)
    write_text(root / "classes.txt", class_list)
    return root


def test_sources_train_on_the_union_of_their_classes(tmp_path):
    first = write_source(tmp_path / "a", "background\ncar\ntruck", 0)
    second = write_source(tmp_path / "b", "Background\nvehicle\nperson", 2)
    write_text(second / "class_mapping.txt", "# ours: theirs\nVehicle: car, Truck")
    split = load_sources(first, second)
    assert split.dataset.classes.names == ["background", "car", "truck", "person"]
    assert any("a/classes.txt lacks person" in note for note in split.notes)
    expected = (
        [["background", "person"], ["car"], ["truck"]],
        [["background"], ["car", "truck"], ["person"]],
    )
    for seed, names in zip((0, 2), expected, strict=True):
        positions = (np.argwhere(make_scene(seed)[1] == n)[0][::-1] for n in range(3))
        assert [get_allowed_names(split, split.labeled[seed], *p) for p in positions] == names

    # A class that the source lacks is not scored on its background, and any other class is.
    annotation, is_background = split.labeled[0].ground_truth, make_scene(0)[1] == 0
    for predicted, scored in (0, 0), (1, 0), (3, 255):
        labels = annotation.resolve_sets(None, np.full((32, 48), predicted, np.uint8))
        assert (labels[is_background] == scored).all()


def test_a_migrated_run_keeps_its_reading(tmp_path):
    first = write_source(tmp_path / "a", CLASS_LIST, 0)
    second = write_images(tmp_path / "b", 1)
    write_cvat(second, '<polygon label="leaf" points="1,20;9,20;9,29"/>', LINE.format("twig", y=5))
    shutil.copyfile(save_image(tmp_path / "new.png", make_scene(9)[0]), second / "images/0.png")
    split = load_sources(first, second, ignores_weak_labels=True)
    mask = split.labeled[-1].ground_truth
    assert split.dataset.classes.names == CLASS_LIST.split() and mask.kind == "mask"
    assert mask()[5, 10] == 255 and mask()[31, 47] == 0


def test_full_masks_go_to_val_before_sparse_labels(tmp_path):
    write_dataset(tmp_path, top=20)
    for seed in range(4, 20):
        mask = make_scene(seed)[1]
        mask[1:-1] = 255
        save_image(tmp_path / f"masks/{seed}.png", mask)
    split = load_split(tmp_path)
    assert [sample.ground_truth.kind for sample in split.val] == ["mask"] * 3
    assert len(split.labeled) == 17


def test_clicks_on_the_photo_of_a_held_out_mask_do_not_train(tmp_path):
    rows = ["image,x,y,class"]
    for index in range(16):
        (image, mask), name = make_scene(index), f"slide{index // 2}_tile{index % 2}.png"
        save_image(tmp_path / "images" / name, image)
        if index % 2:
            rows.append(f"{name},0,0,leaf")
        else:
            save_image(tmp_path / "masks" / name, mask)
    write_text(tmp_path / "points.csv", "\n".join(rows))
    write_text(tmp_path / "classes.txt", CLASS_LIST)
    split = load_split(tmp_path)
    fold = split.build_fold([split.labeled[0].name])
    for trained, held_out in (split.labeled, split.val), (fold.labeled, fold.test):
        trained_slides, held_out_slides = (
            {s[:6] for s in get_stems(g)} for g in (trained, held_out)
        )
        assert trained_slides.isdisjoint(held_out_slides)
        assert len(trained) == 2 * len(trained_slides) >= 8


def test_a_source_of_tags_alone_restricts_the_same_images_in_another(tmp_path):
    first = write_images(write_source(tmp_path / "a", CLASS_LIST, 0), 1, first_seed=5)
    second = write_images(tmp_path / "b", 2, first_seed=5)
    write_text(second / "tags.csv", "image,class\n5.png,leaf\n6.png,stone")
    split = load_sources(first, second)
    allowed = [get_allowed_names(split, s, 0, 0) for s in load_unlabeled_pool(split).samples]
    assert allowed == [["background", "leaf"], ["background", "stone"]]


def test_a_box_beside_a_stroke_is_no_mask(tmp_path):
    box = '<box label="leaf" xtl="4" ytl="4" xbr="24" ybr="14"/>'
    write_cvat(write_images(tmp_path), box, LINE.format("background", y=20))
    assert load_sources(tmp_path).labeled[0].ground_truth.kind == "scribbles"


def test_masks_take_precedence_over_voc_boxes(tmp_path):
    write_voc_boxes(write_images(tmp_path))
    for seed in range(3):
        save_image(tmp_path / f"masks/{seed}.png", 255 * np.tri(32, 48, seed, np.uint8))
    assert [sample.ground_truth.kind for sample in load_sources(tmp_path).labeled] == ["mask"] * 3


def test_a_later_mask_with_fewer_classes_replaces_the_earlier_one(tmp_path):
    first, second = write_source(tmp_path / "a", CLASS_LIST, 0), write_images(tmp_path / "b", 1)
    write_cvat(second, '<polygon label="leaf" points="1,20;9,20;9,29"/>')
    names = [sample.name for sample in load_sources(first, second).labeled]
    assert names == ["train/images/1.png", "data2/images/0.png"]
