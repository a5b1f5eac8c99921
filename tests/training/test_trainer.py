"""`Trainer` on samples in memory. The encoder is tiny and random."""

import numpy as np
import pytest
from helpers import make_class_table, make_scene, make_settings

from omni_tf import CancellationToken, Cancelled, events
from omni_tf.datasets.samples import Sample
from omni_tf.training.input_pipeline import TrainingData
from omni_tf.training.networks import create_network
from omni_tf.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("tiny_encoder")

CLASSES = make_class_table(3)


def make_sample(seed, hidden_class=None):
    image, mask = make_scene(seed)
    return Sample.from_arrays(f"{seed}", image, np.where(mask == hidden_class, 255, mask))


def predict_mask(trainer, seed):
    images = np.stack([make_scene(seed)[0]] * 2).astype("f")
    return np.argmax(trainer.export_network(use_best=False)(images)[0], -1)


def test_a_head_learns_a_new_annotation_without_files_or_retracing_and_cancels(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMNI_TF_CACHE", str(tmp_path / "cache"))
    settings = make_settings(
        model="dinov2",
        backbone="small",
        head="detail",
        frozen=True,
        steps=200,
        learning_rate=0.01,
        ema=0.0,
        precision="float32",
    )
    monkeypatch.setattr(type(settings), "augmented_copies", 2)
    data = TrainingData(CLASSES, [make_sample(0, hidden_class=2)], val=[make_sample(2)])
    received, token = [], CancellationToken()
    trainer = Trainer(
        create_network(settings, CLASSES),
        data,
        settings,
        observer=events.Observer(received.append, token),
    )
    expected = make_scene(9)[1]

    trainer.train(40)
    assert trainer.step == 40 and (predict_mask(trainer, 9)[expected == 2] == 2).mean() < 0.1
    train_function = trainer.objective.train_function
    traces = []
    monkeypatch.setattr(trainer.objective, "train_step", traces.append)  # only tracing calls it

    trainer.add_annotations([make_sample(0), make_sample(1)])
    assert [sample.name for sample in trainer.data.labeled] == ["0", "1"]
    trainer.train(70)
    assert (predict_mask(trainer, 9) == expected).mean() > 0.85
    assert trainer.objective.train_function is train_function and not traces
    validations = [e.metrics for e in received if isinstance(e, events.ValidationCompleted)]
    assert [row["step"] for row in validations] == [67] and "val_miou" in validations[0]

    def cancel_at_step_115(event):
        if isinstance(event, events.StepCompleted) and event.step == 115:
            token.cancel()

    trainer.observer = events.Observer(cancel_at_step_115, token)
    with pytest.raises(Cancelled):
        trainer.train()
    assert 115 <= trainer.step < 134 and not trainer.is_finished
    trainer.observer = events.Observer()
    trainer.train()
    assert trainer.is_finished and [row["step"] for row in trainer.history] == [67, 134, 200]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.usefixtures("tiny_network", "untraced")
def test_pausing_exporting_and_restoring_do_not_change_the_weights():
    settings = make_settings(steps=4, ema=0.5, precision="float32")
    data = TrainingData(CLASSES, [make_sample(seed) for seed in range(3)])

    def build_trainer():
        return Trainer(create_network(settings, CLASSES), data, settings, seed=1)

    uninterrupted, paused, restored = build_trainer(), build_trainer(), build_trainer()
    uninterrupted.train()
    paused.train(2)
    paused.export_network()
    restored.restore_checkpoint(paused.get_checkpoint())
    for trainer in paused, restored:
        trainer.train()
        np.testing.assert_equal(
            trainer.export_network().get_weights(), uninterrupted.export_network().get_weights()
        )
