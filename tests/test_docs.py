"""The manual's commands, examples and links."""

import inspect
import re
import shlex
import shutil
from dataclasses import fields, replace
from typing import get_args

import numpy as np
import pytest
from helpers import PROJECT, make_scene, save_image, write_dataset

import omni_tf
from omni_tf import api, events
from omni_tf.cli import COMMANDS, main
from omni_tf.config import RunOptions, TrainOptions
from omni_tf.config.settings import DEFAULT_BACKBONES
from omni_tf.config.training_options import PYTHON_ONLY_FIELDS
from omni_tf.datasets.readers.demo.directories import write_poses
from omni_tf.models.catalog import FROM_SCRATCH
from omni_tf.pipeline.train import train

PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
API_PAGE = PROJECT / "docs/api.md"
# The other pages' commands need Cityscapes, CamVid or a cluster, so only their flags are checked.
RUNNABLE_PAGES = [PAGES[0]]
for name in "run", "training", "students", "labeling", "deploying", "python", "pose":
    RUNNABLE_PAGES.append(PROJECT / f"docs/{name}.md")
COMMAND_PATTERN = r"^(?:omni-tf |python (?=\w+\.py))(.+)$|"
COMMAND_PATTERN += r"`(?:omni-tf )?((?:run|train|distill|evaluate|suggest|export) --[^`]+)`"
COMMAND_LINES = {
    (block or inline).replace(".py", "", 1)
    for page in PAGES
    for block, inline in re.findall(COMMAND_PATTERN, page.read_text(encoding="utf-8"), re.MULTILINE)
    if "--help" not in inline
}


def read_python_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)


@pytest.fixture
def parse_command(monkeypatch):
    """Return a function from command-line arguments to the options that would be executed."""
    received = []
    monkeypatch.setattr("omni_tf.api.execute_command", received.append)

    def parse_arguments(arguments):
        main(arguments)
        return received.pop()

    return parse_arguments


@pytest.fixture
def small_demo(tmp_path, monkeypatch):
    """Run in an empty directory, with a demo data set of a few images."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMNI_TF_CACHE", str(tmp_path / "cache"))
    sizes = {"train": 9, "val": 2, "test": 2}
    monkeypatch.setattr("omni_tf.datasets.readers.demo.directories.SPLIT_SIZES", sizes)


@pytest.fixture
def tiny_default_run(monkeypatch):
    """`run` defaults to the tiny network, which builds and loads far faster than a head."""
    execute_command = api.execute_command

    def execute_with_unet(options, *args):
        if isinstance(options, RunOptions) and not options.selects_non_transformer:
            options = replace(options, model="unet", size="32x48")
        return execute_command(options, *args)

    monkeypatch.setattr(api, "execute_command", execute_with_unet)


@pytest.mark.parametrize("line", sorted(COMMAND_LINES))
def test_a_documented_command_has_valid_flags(line, parse_command):
    arguments = shlex.split(line, comments=True)
    assert type(parse_command(arguments)) is COMMANDS[arguments[0]]


@pytest.mark.usefixtures("small_demo", "fake_trainer", "tiny_default_run")
@pytest.mark.usefixtures("tiny_encoder", "unoptimized_graphs")
def test_the_manuals_commands_and_examples_run(tmp_path, monkeypatch):
    """In page order and in one directory, with a fake trainer and small data."""
    monkeypatch.setattr("omni_tf.runtime.backend.Device.precision", "float32")  # traces fastest
    monkeypatch.setattr("omni_tf.pipeline.model_training.load_pretrained", lambda *_: None)
    monkeypatch.setattr("omni_tf.config.resolution.schedule.BUDGET_SCALES", [1])
    monkeypatch.setattr("omni_tf.config.resolution.schedule.MAX_TUNING_STEPS", 0)
    monkeypatch.setattr("omni_tf.config.resolution.sizes.MAX_UPSCALE", 1)
    write_dataset(tmp_path / "my_data", top=6)
    write_poses(tmp_path / "lsp", 140)
    for seed in range(20, 24):
        save_image(tmp_path / f"more_images/{seed}.png", make_scene(seed)[0])
    for name in "photos/street.jpg", "people/a.jpg":
        save_image(tmp_path / name, make_scene(30)[0])

    executed, namespace = set(), {}
    for page in RUNNABLE_PAGES:
        if page.stem == "pose":  # the fake trainer's color classifier needs masks
            monkeypatch.setattr("fake_trainer.fit_color_classifier", lambda *_: None)
        for language, code in re.findall(
            r"```(sh|python)\n(.*?)```", page.read_text("utf-8"), re.S
        ):
            if language == "python":
                exec(code, namespace)
            for line, _ in (
                re.findall(COMMAND_PATTERN, code, re.MULTILINE) if language == "sh" else ()
            ):
                argv = shlex.split(line.replace(".py", "", 1), comments=True)
                if {"cityscapes", "runs/heads"} & {*argv}:  # needs downloads; builds real heads
                    continue
                if "corrected.zip" in argv:
                    shutil.copy("runs/mine/to_label.zip", "corrected.zip")
                main(argv)
                executed.add(argv[0])
    assert executed == COMMANDS.keys()
    assert namespace["mask"].shape == namespace["labels"].shape[1:] == (32, 48)


@pytest.mark.parametrize(
    ("flags", "value"), [([], None), (["--weighting"], True), (["--no-weighting"], False)]
)
def test_a_switch_is_on_off_or_the_recipe_default(flags, value, parse_command):
    assert parse_command(["distill", *flags]).weighting is value


@pytest.mark.usefixtures("small_demo", "fake_trainer")
def test_the_cancellation_example_stops_and_resumes(capsys):
    exec(read_python_examples(API_PAGE)[0], namespace := {})
    output = capsys.readouterr().out
    assert "Saved the state after step 50." in output and "resuming after step 50" in output
    assert namespace["path"].exists()


@pytest.mark.usefixtures("tiny_network")
def test_the_trainer_example_learns_its_masks():
    _, example = read_python_examples(API_PAGE)
    exec(example, namespace := {})
    predicted = np.argmax(namespace["probabilities"], -1)
    assert namespace["trainer"].is_finished and (predicted == namespace["masks"][6:]).mean() > 0.8


def test_the_api_page_lists_every_keyword_and_event():
    text = API_PAGE.read_text("utf-8")
    functions = (getattr(omni_tf, name) for name in (*COMMANDS, "load"))
    keywords = {name for function in functions for name in inspect.signature(function).parameters}
    assert keywords <= {*re.findall(r"`(\w+)`", text)}
    for event in get_args(events.Event):
        field_names = ", ".join(f"`{field.name}`" for field in fields(event))
        assert f"| `{event.__name__}` | {field_names} |" in text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)$", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_every_python_example_is_on_a_page_that_runs():
    tfds_page = PROJECT / "docs/cityscapes.md"  # test_cityscapes runs its example
    assert {page for page in PAGES if "```python" in page.read_text("utf-8")} <= {
        *RUNNABLE_PAGES,
        tfds_page,
        API_PAGE,
        PROJECT / "docs/architecture.md",
    }


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_each_flag_and_the_basic_flags_first(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    text = capsys.readouterr().out
    listed = re.findall(r"^. --([\w-]+)[ ,]", text.replace("--from ", "--from-run "), re.MULTILINE)
    flags = {field.name for field in fields(COMMANDS[name])} - {*PYTHON_ONLY_FIELDS}
    positional = {"images"} if name == "predict" else set()
    assert {flag.replace("-", "_") for flag in listed} == flags - positional
    assert "default: None" not in text
    assert name != "run" or listed[:4] == ["data", "unlabeled", "run", "minutes"]


@pytest.mark.usefixtures("unoptimized_graphs")
def test_the_model_that_the_architecture_page_adds_trains_and_predicts(data, tmp_path, monkeypatch):
    exec(read_python_examples(PROJECT / "docs/architecture.md")[0], namespace := {})
    monkeypatch.setitem(FROM_SCRATCH, "toy", namespace["build_toy"])
    monkeypatch.setitem(DEFAULT_BACKBONES, "toy", None)
    options = TrainOptions(run=tmp_path / "run", data=data, steps=40, batch_size=4, width=8)
    object.__setattr__(options, "model", "toy")  # the option's choices are fixed at import time
    train(options)
    image, mask = make_scene(40)
    assert (omni_tf.load(tmp_path / "run")(image) == mask).mean() > 0.8
