"""Declarations of the known directory layouts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from omni_tf.datasets import cityscapes
from omni_tf.datasets.classes import ClassTable
from omni_tf.datasets.readers import class_formats
from omni_tf.datasets.readers.class_lists import read_class_list

# Files that mark a directory of model outputs, which must never be read as ground truth.
OUTPUT_MARKERS = ("run.json", "predictions.json")
# In addition to these, any top-level directory with a role in its name is a split.
DEFAULT_SPLITS = {"train": (".", "train", "training")}
NAMED_SPLITS = {"train": ("train", "training")}
NO_SPLITS = {"train": (".",)}
DEFAULT_MASK_SUFFIXES = tuple(
    separator + word for word in ("mask", "label", "labels", "gt", "seg") for separator in "_-."
)


@dataclass(frozen=True)
class Layout:
    """A directory layout. Paths are relative to the data directory; `{}` is the split's name."""

    name: str
    markers: tuple[str, ...]  # the layout applies if all of these exist
    classes: Callable[[Path], ClassTable]  # called with the path of the first marker
    images: tuple[str, ...]  # the first directory that contains images is used
    masks: tuple[str, ...]  # an image takes its mask from the first that has one
    splits: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: DEFAULT_SPLITS)
    image_suffix: str = ""  # ends the image's stem, but not the mask's
    mask_suffixes: tuple[str, ...] = DEFAULT_MASK_SUFFIXES  # may end a mask's stem
    requires_mask_suffix: bool = False  # the mask directory also contains other files
    unlabeled_splits: tuple[str, ...] = ()  # splits whose masks are placeholders or coarse
    skipped: Mapping[str, str] = field(default_factory=dict)  # the reason, by stem


NATIVE = Layout(
    "images and masks", ("classes.txt",), read_class_list, ("{}/images",), ("{}/masks",)
)

CITYSCAPES = Layout(
    "Cityscapes",
    ("leftImg8bit",),
    lambda _: cityscapes.build_class_table(),
    images=tuple(
        f"{prefix}leftImg8bit/{{}}"
        for prefix in ("", "leftImg8bit_trainvaltest/", "leftImg8bit_trainextra/")
    ),
    masks=("gtFine/{}", "gtFine_trainvaltest/gtFine/{}"),
    splits={"train": ("train",), "val": ("val",), "test": ("test",), "unlabeled": ("train_extra",)},
    image_suffix=cityscapes.IMAGE_SUFFIX,
    mask_suffixes=(cityscapes.MASK_SUFFIX,),
    requires_mask_suffix=True,
    unlabeled_splits=("test", "train_extra"),
    skipped={cityscapes.BLACK_IMAGE_NAME: "the image is black"},
)

VOC = Layout(
    "PASCAL VOC",
    ("JPEGImages", "SegmentationClass"),
    class_formats.build_voc_classes,
    images=("JPEGImages",),
    masks=("SegmentationClassPNG", "SegmentationClass", "SegmentationClassAug"),
    splits=NO_SPLITS,
)
CVAT = replace(
    VOC,
    name="CVAT segmentation mask",
    markers=("labelmap.txt", "SegmentationClass"),
    classes=partial(read_class_list, pattern=class_formats.LABELMAP),
)
LABELME = replace(
    VOC,
    name="labelme VOC",
    markers=("class_names.txt", "JPEGImages"),
    classes=class_formats.read_labelme_classes,
)

SEGNET = Layout(
    "CamVid",
    ("trainannot",),
    class_formats.detect_segnet_classes,
    images=("{}",),
    masks=("{}annot", "{}_labels"),
    splits=NAMED_SPLITS,
    mask_suffixes=("_L", "_P"),
)
CAMVID = replace(
    SEGNET,
    markers=("label_colors.txt", "train"),
    classes=partial(read_class_list, pattern=class_formats.COLOR_THEN_NAME),
)
CAMVID_UNSPLIT = replace(
    CAMVID,
    markers=("label_colors.txt",),
    images=("701_StillsRaw_full", "images"),
    masks=("LabeledApproved_full", "labels", "masks"),
    splits=NO_SPLITS,
)

ROBOFLOW = Layout(
    "Roboflow PNG masks",
    ("train/_classes.csv",),
    class_formats.read_roboflow_classes,
    images=("{}",),
    masks=("{}",),
    splits=NAMED_SPLITS,
    mask_suffixes=("_mask",),
    requires_mask_suffix=True,
)


NNUNET = Layout(
    "nnU-Net",
    ("dataset.json", "imagesTr", "labelsTr"),
    class_formats.read_nnunet_classes,
    images=("images{}",),
    masks=("labels{}",),
    splits={"train": ("Tr",), "test": ("Ts",)},
    image_suffix="_0000",
)


def _build_mapillary_layout(config: str, masks: str) -> Layout:
    classes = class_formats.read_mapillary_classes
    return Layout("Mapillary Vistas", (config,), classes, ("{}/images",), (masks,), NAMED_SPLITS)


# The first layout whose markers all exist applies.
LAYOUTS = (
    NNUNET,
    CVAT,
    LABELME,
    replace(VOC, markers=("classes.txt", *VOC.markers), classes=read_class_list),
    replace(SEGNET, markers=("classes.txt", *SEGNET.markers), classes=read_class_list),
    NATIVE,
    CITYSCAPES,
    replace(CITYSCAPES, markers=("leftImg8bit_trainvaltest/leftImg8bit",)),
    VOC,
    replace(VOC, markers=("JPEGImages", "SegmentationClassAug")),
    CAMVID,
    CAMVID_UNSPLIT,
    replace(SEGNET, markers=("class_dict.csv", "train_labels"), classes=read_class_list),
    SEGNET,
    ROBOFLOW,
    replace(ROBOFLOW, markers=("_classes.csv",), splits=NO_SPLITS),
    _build_mapillary_layout("config_v1.2.json", "{}/v1.2/labels"),
    _build_mapillary_layout("config_v2.0.json", "{}/v2.0/labels"),
    replace(
        _build_mapillary_layout("config.json", "{}/labels"),
        markers=("config.json", "training/labels"),
    ),
)

# Class list readers by file name, for data in no known layout.
CLASS_LISTS = {layout.markers[0]: layout.classes for layout in (NATIVE, CVAT, LABELME, CAMVID)} | {
    "class_dict.csv": read_class_list,
    "label_class_dict.csv": read_class_list,
    "_classes.csv": ROBOFLOW.classes,
}
