"""Class lists with headings, further columns, spreadsheet numbers and ignore values."""

import pytest

from omni_tf.datasets.readers.class_formats import read_nnunet_classes, read_roboflow_classes
from omni_tf.datasets.readers.class_lists import read_class_list
from omni_tf.runtime.files import write_json
from omni_tf.runtime.messages import UserError


def read_table(directory, text, reader=read_class_list):
    path = directory / "classes.txt"
    path.write_text(text, encoding="utf-8")
    return reader(path)


@pytest.mark.parametrize(
    "text",
    [
        "class_name\nbackground\nleaf",
        "Category\nbackground\nleaf",
        "label\nbackground\nleaf",
        "name,remark\nbackground\nleaf,green",
        ",name\n0,background\n1,leaf",
        "name,color\nbackground,black\nleaf,green",
    ],
)
def test_a_heading_is_not_a_class(tmp_path, text):
    table = read_table(tmp_path, text)
    assert (table.names, table.by_value) == (["background", "leaf"], {0: 0, 1: 1, 255: 255})


@pytest.mark.parametrize("reader", [read_class_list, read_roboflow_classes])
@pytest.mark.parametrize(
    "text",
    [
        "0.0,background\n7.0,leaf",
        "0,00;background\n7,00;leaf",
        "Pixel Value,Class\n0E+00,background\n7E+00,leaf",
        'Class,Remarks,Pixel Value\nbackground,"a, b",0\nleaf,,7',
        "sep=;\nid;name;value;area\n1;background;0;0,5\n2;leaf;7;0,25",
        "My classes\n\nlabel\tname\n0\tbackground\n7\tleaf",
        "\ufeffclassId,className\r\n0,background\r\n7,leaf\r\n,\r\n",
    ],
)
def test_values_as_spreadsheets_save_them(tmp_path, text, reader):
    table = read_table(tmp_path, text, reader)
    assert (table.names, table.by_value) == (["background", "leaf"], {0: 0, 7: 1, 255: 255})


@pytest.mark.parametrize(
    "text",
    [
        "background,0.0,0.0,0.0\nleaf,10.0,200.0,30.0",
        "name,r,g,b\nbackground,0E+00,0,0\nleaf,1.0E+01,200,30",
        "b,g,r,name\n0,0,0,background\n30,200,10,leaf",
        "name,r,g,b,count\nbackground,0,0,0,5\nleaf,10,200,30,9",
        "id,name,color,remark\n0,background,#000000,\n1,leaf,#0AC81E,x",
        'name,rgb\nbackground,"(0, 0, 0)"\nleaf,"(10, 200, 30)"',
    ],
)
def test_colors_as_spreadsheets_save_them(tmp_path, text):
    table = read_table(tmp_path, text)
    assert table.names == ["background", "leaf"]
    assert table.by_color == {(0, 0, 0): 0, (10, 200, 30): 1}


@pytest.mark.parametrize(
    ("text", "void_value"),
    [
        ("0 a\n1 b\n255 ignore", 255),
        ("0 a\n1 b\n255 unlabeled", 255),
        ("0 a\n1 b\n255 unknown", 255),
        ("0 a\n1 b\n9 Don't care", 9),
        ("-100 ignore_index\n0 a\n1 b", -100),
        ("a 0\nb 1\nnodata -9999", -9999),
        ("a\nb\n255 ignore", 255),
        ("ignore = 9\na\nb", 9),
        ("a\nb\n__ignore__", 2),
        ("id,name,ignore\n0,a,False\n1,b,False\n5,c,True", 5),
    ],
)
def test_ignore_names_are_void(tmp_path, text, void_value):
    table = read_table(tmp_path, text)
    assert table.names == ["a", "b"]
    assert table.by_value == {0: 0, 1: 1, 255: 255, void_value: 255}


@pytest.mark.parametrize("names", [["pH 1.0", "pH 2.0"], ["label", "box"], ["red, ripe", "raw"]])
def test_names_that_resemble_headings_or_numbers_remain(tmp_path, names):
    assert read_table(tmp_path, "\n".join(names)).names == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,name\n0,a\n1,b\nNaN,c", "line 4.*an integer"),
        ("id,name\n0,a\n1.5,b\n2,c", "line 3.*an integer"),
        ("id,name\n0,a\n1,", "line 3.*a class name"),
        ("name,r,g,b\na,0,0,0\nb,,1,1", "line 3.*a color"),
        ("r,g,b\n0,0,0\n1,1,1", "no column of class names"),
        ("name,id,trainId\na,7,0\nb,8,1", "several columns"),
        ("name,Wert\na,0\nb,9", "may hold the mask values"),
        ("a,0,soil\nb,9,plant", "heading for each column"),
        ("a\nb\n1 ignore", "value of a class"),
    ],
)
def test_an_ambiguous_table_is_rejected(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_table(tmp_path, text)


def test_an_nnunet_list_of_one_value_is_not_a_region(tmp_path):
    path = tmp_path / "dataset.json"
    (tmp_path / "imagesTr").mkdir()
    write_json(path, {"labels": {"background": 0, "leaf": [1], "ignore": 2}})
    assert read_nnunet_classes(path).by_value == {0: 0, 1: 1, 2: 255, 255: 255}
    write_json(path, {"labels": {"background": 0, "whole": [1, 2], "core": 2}})
    with pytest.raises(UserError, match=r"'whole' several values\. Regions"):
        read_nnunet_classes(path)
