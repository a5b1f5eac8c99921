"""Class list formats of public datasets and annotation tools."""

import re
from pathlib import Path

from omni_tf.datasets.classes import VOID, ClassTable, Color, Label, is_void_name
from omni_tf.datasets.dataset import list_image_files, resolve_path_case, split_suffix
from omni_tf.datasets.decoding import images
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.decoding.masks import read_mask
from omni_tf.datasets.readers.class_lists import RGB, SEPARATOR, read_class_list
from omni_tf.datasets.readers.coco_files import PARSE_ERRORS
from omni_tf.runtime.files import read_json
from omni_tf.runtime.messages import UserError

COLOR_THEN_NAME = rf"{RGB}{SEPARATOR}(?P<name>.+)"  # CamVid's label_colors.txt
LABELMAP = rf"(?P<name>[^:]+)(?::\s*(?:{RGB})?(?::.*)?)?"  # CVAT's
VALUE_THEN_NAME = r"(?P<value>\d+)\s*[,;\t]\s*(?P<name>.+)"  # Roboflow's _classes.csv

VOC_NAMES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "
    "motorbike person pottedplant sheep sofa train tvmonitor"
)
CAMVID_11 = (
    "sky 128 128 128, building 128 0 0, pole 192 192 128, road 128 64 128, sidewalk 0 0 192, "
    "tree 128 128 0, sign 192 128 128, fence 64 64 128, car 64 0 128, pedestrian 64 64 0, "
    "bicyclist 0 128 192, void 0 0 0"
)
CAMVID_32 = (
    "Animal 64 128 64, Archway 192 0 128, Bicyclist 0 128 192, Bridge 0 128 64, Building 128 0 0, "
    "Car 64 0 128, CartLuggagePram 64 0 192, Child 192 128 64, Column_Pole 192 192 128, "
    "Fence 64 64 128, LaneMkgsDriv 128 0 192, LaneMkgsNonDriv 192 0 64, Misc_Text 128 128 64, "
    "MotorcycleScooter 192 0 192, OtherMoving 128 64 64, ParkingBlock 64 192 128, "
    "Pedestrian 64 64 0, Road 128 64 128, RoadShoulder 128 128 192, Sidewalk 0 0 192, "
    "SignSymbol 192 128 128, Sky 128 128 128, SUVPickupTruck 64 128 192, TrafficCone 0 0 64, "
    "TrafficLight 0 64 64, Train 192 64 128, Tree 128 128 0, Truck_Bus 192 128 192, "
    "Tunnel 64 0 64, VegetationMisc 192 192 0, void 0 0 0, Wall 64 192 0"
)


def compute_voc_color(value: int) -> Color:
    """Return VOC's palette color: the bits of `value` fill R, G and B in turn, high bit first."""
    return tuple(
        sum((value >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3))
        for channel in range(3)
    )


def _build_voc_table(names: list[str], origin: object) -> ClassTable:
    labels = [
        Label(name, value, compute_voc_color(value), is_void_name(name))
        for value, name in enumerate(names)
    ]
    return ClassTable([*labels, Label("void", VOID, compute_voc_color(VOID), void=True)], origin)


def build_voc_classes(_: Path) -> ClassTable:
    return _build_voc_table(VOC_NAMES.split(), "PASCAL VOC (no labelmap.txt names others)")


def read_labelme_classes(path: Path) -> ClassTable:
    names = [label.name for label in read_class_list(path, r"(?P<name>.+)").labels]
    return _build_voc_table([name for name in names if name != "__ignore__"], path)


def read_roboflow_classes(path: Path) -> ClassTable:
    """Return the classes in `_classes.csv`, which must be identical in all splits."""
    table = read_class_list(path, VALUE_THEN_NAME)
    for other in sorted(path.parents[1].glob(f"*/{path.name}")):
        is_split = re.fullmatch("train|valid|val|test", path.parent.name, re.IGNORECASE)
        if is_split and read_class_list(other, VALUE_THEN_NAME).labels != table.labels:
            raise UserError(f"{other} and {path} differ. Export all splits together.")
    return table


def detect_segnet_classes(masks: Path) -> ClassTable:
    """Return SegNet's 11 classes, unless the masks have colors that only the full 32 have."""
    reduced, full = (_parse_camvid_classes(text) for text in (CAMVID_11, CAMVID_32))
    directories = sorted(masks.parent.glob("*annot"))
    sampled_paths = (d / name for d in directories for name in list_image_files(d)[:3])
    for path in sampled_paths:
        try:
            codes = read_mask(path, Resolution((1, 1)))[2]
        except images.DECODING_ERRORS:
            continue  # reported when the masks are decoded
        if any(code.color in full.by_color.keys() - reduced.by_color.keys() for code in codes):
            return full
    return reduced


def _parse_camvid_classes(text: str) -> ClassTable:
    labels = [
        Label(name, value, tuple(map(int, color)), void=name == "void")
        for value, (name, *color) in enumerate(map(str.split, text.split(",")))
    ]
    return ClassTable(labels, "CamVid (no label_colors.txt names others)")


def read_mapillary_classes(path: Path) -> ClassTable:
    try:
        labels = [
            Label(entry["name"], value, tuple(entry["color"]), not entry.get("evaluate", True))
            for value, entry in enumerate(read_json(path)["labels"])
        ]
    except PARSE_ERRORS as error:
        raise UserError(f"{path} is not a Mapillary Vistas config: {error!r}.") from error
    return ClassTable(labels, path)


def read_nnunet_classes(path: Path) -> ClassTable:
    """Return the classes in dataset.json: name to value in version 2, the reverse in version 1."""
    images = list_image_files(resolve_path_case(path.parent, "imagesTr") or path.parent)
    if len({split_suffix(name)[0][-5:] for name in images}) > 1:
        raise UserError(
            f"{path.parent} has a file for each channel of an image. Save each image as one TIFF "
            "named CASE_0000.tif, and choose among its channels with --bands."
        )
    content = read_json(path)
    try:
        pairs = content["labels"].items()
        pairs = [(b, a) if isinstance(b, str) and a.isdigit() else (a, b) for a, b in pairs]
        if regions := [name for name, value in pairs if isinstance(value, list) and value[1:]]:
            raise UserError(
                f"{path} gives {regions[0]!r} several values. Regions overlap, and a pixel has one "
                "class here: give each mask value a separate name in `labels`."
            )
        labels = [
            Label(name, int(value[0] if isinstance(value, list) else value), void=name == "ignore")
            for name, value in pairs
        ]
    except PARSE_ERRORS as error:
        raise UserError(f"{path} must give each of its `labels` an integer ({error!r}).") from error
    return ClassTable(sorted(labels, key=lambda label: label.value), path)
