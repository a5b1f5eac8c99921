"""A split list or table is applied, or reported as a problem."""

import pytest
from helpers import make_scene, save_image, write_dataset
from reader_helpers import write_text_files

from omni_tf.datasets.readers.catalog import open_dataset

ABSENT_ROWS = "".join(f"absent_{n} 1 1\n" for n in range(120))


def open_with_files(root, files, **counts):
    write_dataset(root, top=5, **counts)
    write_text_files(root, files)
    return open_dataset(root)


def get_stems(examples):
    return sorted(example.image.stem for example in examples)


@pytest.mark.parametrize(
    "files",
    [
        {"val.txt": f"{ABSENT_ROWS}2 1 1\n3 1 1", "test.txt": "4"},
        {"val.csv": "a,b,c,d,image\n0,1,1,1,2.png\n1,1,1,1,3.png", "test.csv": "0,4.png"},
        {"split.csv": "image,source,split\n0,test,train\n1,test,\n2,,val\n3,,val\n4,,test"},
        {"split.txt": "train 0.png\nval 2.png\nval 3.png\ntest 4.png"},
        {"split.csv": "train,val,test\n0.png,2.png,4.png\n,3.png,"},
        {"split.csv": "image,is_val,is_test\n0.png,0,0\n2.png,1,0\n3.png,1,0\n4.png,0,1"},
        {"metadata.csv": "id,split,path\n7,valid,2.png\n8,valid,3.png\n9,test,4.png"},
        {"splits.json": '{"train": ["0.png"], "val": ["2.png", "3.png"], "test": ["4.png"]}'},
        {"meta/val.txt": "2\n3", "meta/test.txt": "4"},
        {"meta/split.csv": "2,val\n3,val\n4,test"},
        {"meta/train2017.txt": "0", "meta/val2017.txt": "2\n3", "meta/test2017.txt": "4"},
    ],
)
def test_lists_and_tables_are_applied(tmp_path, files):
    dataset = open_with_files(tmp_path, files)
    assert dataset.problems == []
    assert (get_stems(dataset.val), get_stems(dataset.test)) == (["2", "3"], ["4"])


def test_an_image_called_test_does_not_hide_the_list(tmp_path):
    save_image(tmp_path / "images/test.png", make_scene(9)[0])
    assert get_stems(open_with_files(tmp_path, {"test.txt": "4"}).test) == ["4"]


def test_test_list_is_applied_when_a_val_directory_exists(tmp_path):
    dataset = open_with_files(tmp_path, {"meta/train.txt": "0", "meta/test.txt": "4"}, val=1)
    assert (get_stems(dataset.val), get_stems(dataset.test)) == (["5"], ["4"])


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"split.csv": "image,split\n0.png,\n1.png,"}, "no column has the values"),
        ({"split.csv": "0.png,0\n1.png,1"}, "no column has the values"),
        ({"split.csv": "0.png,train\n1.png,holdout"}, "line 2: the split 'holdout'"),
        ({"split.csv": "0.png,train,val\n1.png,val,train"}, "several split columns"),
        ({"split.csv": "x.png,train\ny.png,val"}, "matches an image"),
        ({"val.txt": "x.png"}, "matches an image"),
        ({"a/val.txt": "1", "b/val.txt": "2"}, "a/, b/ list different splits"),
    ],
)
def test_ambiguous_lists_and_tables_are_problems(tmp_path, files, expected):
    (problem,) = open_with_files(tmp_path, files).problems
    assert expected in problem


def test_only_a_split_table_must_be_utf8(tmp_path):
    table = tmp_path / "metadata.csv"
    table.write_text("image,site\n2.png,Köln", encoding="latin-1")
    assert open_with_files(tmp_path, {}).problems == []
    table.write_text("image,site,split\n2.png,Köln,val", encoding="latin-1")
    (problem,) = open_dataset(tmp_path).problems
    assert "metadata.csv is not UTF-8" in problem


@pytest.mark.parametrize("name", ["val_fold1.txt", "split.xlsx"])
def test_unused_lists_are_reported(tmp_path, name):
    assert name in open_with_files(tmp_path, {name: "1"}).notes[0]
