"""`predict` and `load` agree on each kind of input, and `predict` survives interruptions."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import PureWindowsPath

import numpy as np
import pytest
import tifffile
from helpers import UNSAFE_NAMES, make_scene, read_files, save_image
from PIL import Image

import omni_tf
from omni_tf.config.settings import Levels
from omni_tf.datasets.classes import VOID
from omni_tf.inference import predict
from omni_tf.inference.exported_predictor import ExportedPredictor
from omni_tf.inference.loaded_model import LoadedModel
from omni_tf.inference.output_files import assign_output_stems
from omni_tf.runtime.files import read_csv, read_json
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory
from omni_tf.tasks.catalog import parse_stored_classes


@pytest.fixture
def fake_export(finished_run, tmp_path, monkeypatch):
    """Options for an ONNX model whose class is the brightest channel. It loads instantly."""

    def run_model(image):
        return {"labels": np.uint8(image.argmax(-1)), "confidence": image.max(-1) / 255}

    classes = parse_stored_classes(RunDirectory(finished_run).read_data_record())
    monkeypatch.setattr(
        "omni_tf.inference.loaded_model.open_export",
        lambda path: ExportedPredictor(run_model, classes, Levels()),
    )
    (tmp_path / "model.onnx").write_text("weights")
    return {"model": tmp_path / "model.onnx", "out": tmp_path / "out"}


def write_images(directory, count):
    return [save_image(directory / f"{n:02}.png", make_scene(n)[0]) for n in range(count)]


def test_predict_and_load_agree_on_jpeg_16_bit_and_transparent_images(finished_run, tmp_path):
    image = make_scene(3, (128, 192))[0]
    is_valid = np.tile(np.arange(192) >= 50, (128, 1))
    rgba, uint16_image = np.dstack([image, np.uint8(255 * is_valid)]), image.astype(np.uint16) * 16
    save_image(tmp_path / "in/photo.jpg", image)
    save_image(tmp_path / "in/alpha.png", rgba)
    tifffile.imwrite(tmp_path / "in/deep.tif", uint16_image)
    tags = [(42113, "s", 0, "0")]
    tifffile.imwrite(tmp_path / "in/nodata.tif", image * is_valid[..., None], extratags=tags)
    outputs = omni_tf.predict(tmp_path / "in", tmp_path / "out", run=finished_run, confidence=True)
    masks = {path.stem: np.asarray(Image.open(mask)) for path, mask in outputs.items()}

    model = omni_tf.load(run=finished_run)
    for path in outputs:
        np.testing.assert_array_equal(model(Image.open(path)), masks[path.stem])
    photo = np.asarray(Image.open(tmp_path / "in/photo.jpg"))
    masked = np.ma.array(image, mask=np.dstack([~is_valid] * 3))
    arrays = {"photo": photo, "deep": uint16_image, "alpha": rgba, "nodata": masked}
    for name, array in arrays.items():
        np.testing.assert_array_equal(model(array), masks[name])
    np.testing.assert_array_equal(masks["deep"], model(image))

    areas = {row["mask"]: row for row in read_csv(tmp_path / "out/areas.csv")}
    for name in "alpha", "nodata":
        np.testing.assert_array_equal(masks[name] != VOID, is_valid)
        assert int(areas[f"{name}.png"][f"{UNSAFE_NAMES[2]} pixels"]) == np.sum(masks[name] == 2)
    assert not np.asarray(Image.open(tmp_path / "out/alpha_confidence.png"))[~is_valid].any()


def test_an_export_scales_12_bits_and_drops_small_components_beside_void(fake_export, tmp_path):
    image = np.zeros((8, 8, 4), np.uint16)
    image[:, :4], image[:, 4:] = (100, 4000, 100, 0), (4000, 100, 100, 4095)
    image[0, 3, 3] = 4095  # all that is visible of a large object
    tifffile.imwrite(tmp_path / "a.tif", image)
    omni_tf.predict(tmp_path / "a.tif", min_area=2, confidence=True, **fake_export)
    expected = np.where(image[..., 3], 0, VOID)
    np.testing.assert_array_equal(Image.open(tmp_path / "out/a.png"), expected)
    assert np.asarray(Image.open(tmp_path / "out/a_confidence.png")).max() == 250


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_predict_is_consistent_and_resumes(
    fake_export, tmp_path, monkeypatch, capsys, signal_number
):
    images, out = write_images(tmp_path / "in", 9), tmp_path / "out"
    predict_samples = LoadedModel.predict_samples

    def raise_after_3(self, *arguments):
        for index, prediction in enumerate(predict_samples(self, *arguments)):
            if index == 2:
                signal.raise_signal(signal_number)
            yield prediction

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LoadedModel, "predict_samples", raise_after_3)
        omni_tf.predict(images, overlays=True, **fake_export)
    finished = [image.name for image in images[:3]]
    assert [row["mask"] for row in read_csv(out / "areas.csv")] == finished
    assert list(read_json(out / "predictions.json")["predictions"]) == finished
    assert len(list(out.glob("*_overlay.jpg"))) == len(list(out.glob("*.png"))) == 3

    (out / "areas.csv").unlink()  # as after SIGKILL
    omni_tf.predict(images, overlays=True, **fake_export)
    assert f"{out}: 6 predictions" in capsys.readouterr().out
    omni_tf.predict(images, tmp_path / "uninterrupted", model=fake_export["model"], overlays=True)
    assert read_files(out) == read_files(tmp_path / "uninterrupted")


def test_only_outdated_outputs_are_recomputed(fake_export, tmp_path, capsys):
    images = write_images(tmp_path / "in", 3)

    def count_predicted(**options):
        omni_tf.predict(images, **fake_export, **options)
        return int(re.search(r": (\d+) predictions", capsys.readouterr().out)[1])

    assert [count_predicted(), count_predicted()] == [3, 0]
    save_image(images[0], make_scene(7)[0])
    (tmp_path / "out/01.png").unlink()
    assert count_predicted() == 2
    assert [count_predicted(overlays=True), count_predicted()] == [3, 0]
    assert count_predicted(min_area=5) == 3
    assert not list(tmp_path.glob("out/*_overlay.jpg"))
    fake_export["model"].write_text("other weights")
    assert count_predicted(min_area=5) == 3


def test_an_oversized_image_does_not_stop_an_export(fake_export, tmp_path, monkeypatch):
    images = write_images(tmp_path / "in", 3)
    save_image(images[1], make_scene(1, (64, 96))[0])
    monkeypatch.setattr("omni_tf.inference.exported_predictor.MAX_OUTPUT_ELEMENTS", 3 * 32 * 48)
    with pytest.raises(UserError, match=r"01\.png exceeds the limit"):
        omni_tf.predict(images, **fake_export)
    assert [row["mask"] for row in read_csv(tmp_path / "out/areas.csv")] == ["00.png", "02.png"]


def test_concurrent_commands_share_an_output_directory(fake_export, tmp_path, monkeypatch):
    images = [save_image(tmp_path / f"in{n}/a.png", make_scene(n)[0]) for n in range(2)]
    barrier, list_images = threading.Barrier(2, timeout=30), predict.collect_input_images

    def list_images_simultaneously(*arguments):
        barrier.wait()
        return list_images(*arguments)

    monkeypatch.setattr(predict, "collect_input_images", list_images_simultaneously)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda image: omni_tf.predict(image, **fake_export), images))
    for index, (image, outputs) in enumerate(zip(images, results, strict=True)):
        np.testing.assert_array_equal(Image.open(outputs[image]), make_scene(index)[0].argmax(-1))
    assert len(read_csv(tmp_path / "out/areas.csv")) == 2


def test_file_names_need_not_be_utf_8(fake_export, tmp_path, capsys):
    name = os.fsdecode(b"caf\xe9")
    image = save_image(tmp_path / name / f"{name}.tif", make_scene(0)[0])
    out = tmp_path / name / "out"
    for _ in range(2):
        outputs = omni_tf.predict(image.parent, out, model=fake_export["model"], overlays=True)
        assert outputs == {image: out / f"{name}.png"}
    assert len(read_csv(out / "areas.csv")) == 1


def test_inputs_on_several_windows_drives():
    paths = "C:/photos/a.png", "C:/photos/old/b.png", "D:/a.png", "//server/share/scans/a.png"
    stems = assign_output_stems([PureWindowsPath(path) for path in paths], {})
    assert stems == ["C/a", "C/old/b", "D/a", "server_share/a"]
