"""The score of a student minus that of its control, which is the gain from unlabeled images.

The confidence interval covers the sampling variance of the scored images and of the seeds.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from omni_tf.datasets.groups import find_independent_units
from omni_tf.datasets.samples import Sample
from omni_tf.report.summary import BETTER, UNCLEAR, UNKNOWN, WORSE
from omni_tf.storage import ModelDirectory
from omni_tf.tasks.task import MIN_COMPARISON_GROUPS, MIN_COMPARISON_IMAGES

RESAMPLE_COUNT = 2000
RESAMPLE_BATCH_SIZE = 100
CONFIDENCE_LEVEL = 0.95

Groups = Sequence[Sequence[int]]  # of image indices
SeedCounts = Sequence[np.ndarray]  # an array of counts for each seed
Variance = tuple[float, int]  # an estimate and its degrees of freedom


def can_compare(samples: Sequence[Sample]) -> bool:
    """Return whether there are enough images and independent groups for an interval."""
    return (
        len(samples) >= MIN_COMPARISON_IMAGES
        and len(find_independent_units(samples)) >= MIN_COMPARISON_GROUPS
    )


def compare_students(
    models: Sequence[ModelDirectory], counts: Mapping[str, np.ndarray], units: Groups, folds: Groups
) -> list[dict[str, Any]]:
    """Return a row for each comparison of a student, over its seeds, with a teacher or control."""
    seed_repeats = defaultdict(list)
    for model in (model for model in models if model.spec.distillation):
        # After round 1 the teachers differ by seed, so only the name identifies a seed repeat.
        key = model.spec.seed_invariant_key, model.spec.round > 1 and model.base_name
        seed_repeats[key].append(model)
    rows = []
    for students in seed_repeats.values():
        student_counts = [counts[model.name] for model in students]
        for role, baselines in _find_baselines(students, models):
            baseline_counts = [counts[model.name] for model in baselines]
            row = {"student": students[0].name, "rival": baselines[0].name, "role": role}
            row |= compare_counts(student_counts, baseline_counts, units, folds)
            rows.append(row | {"models": [model.name for model in (*students, *baselines)]})
    return rows


def _find_baselines(
    students: Sequence[ModelDirectory], models: Sequence[ModelDirectory]
) -> Iterator[tuple[str, list[ModelDirectory]]]:
    """Yield the role and the models of each baseline: every teacher, then the controls."""
    teacher_digests = students[0].spec.teachers
    for model in models:
        # The digest excludes a teacher that has been retrained since.
        if model.name in teacher_digests and model.digest == teacher_digests[model.name]:
            yield "teacher", [model]
    if controls := [m for m in models if any(m.matches_spec(s.spec.control) for s in students)]:
        yield "control", controls


def compare_counts(
    first: SeedCounts, second: SeedCounts, units: Groups | None = None, folds: Groups = ()
) -> dict[str, Any]:
    """Return `first` minus `second`, each the mean over its seeds, with an interval and a verdict.

    Each seed has intersections and unions of shape (image, 2, class). The images of one of the
    `units` are related, and are resampled together. Each of the `folds` was scored by separate
    models with a separate seed. With a single seed the interval covers only the images, so the
    verdict is never BETTER or WORSE.
    """
    image_count = len(first[0])
    units = units or [[n] for n in range(image_count)]
    repeat_count = min(len(first), len(second))
    seed_count = repeat_count * max(len(folds), 1)
    gain = float(_compute_gains(first, second, np.ones((1, image_count)))[0])
    if image_count < MIN_COMPARISON_IMAGES or len(units) < MIN_COMPARISON_GROUPS:
        return {"gain": gain, "interval": None, "verdict": UNKNOWN, "seeds": seed_count}

    variances = [_estimate_image_variance(first, second, units)]
    if repeat_count > 1:
        variances.append(_estimate_seed_variance(first, second))
    margin = _compute_margin(variances)
    if folds:
        margin = max(margin, _compute_margin([_estimate_fold_variance(first, second, folds)]))
    if abs(gain) <= margin:
        verdict = UNCLEAR
    elif seed_count < 2:
        verdict = UNKNOWN
    else:
        verdict = BETTER if gain > 0 else WORSE
    interval = [gain - margin, gain + margin]
    return {"gain": gain, "interval": interval, "verdict": verdict, "seeds": seed_count}


def _estimate_image_variance(first: SeedCounts, second: SeedCounts, units: Groups) -> Variance:
    """Return the bootstrap variance of the gain over `units`."""
    rng, probabilities = np.random.default_rng(0), np.full(len(units), 1 / len(units))
    unit_indices, gains = _get_group_indices(units, len(first[0])), []
    for _ in range(RESAMPLE_COUNT // RESAMPLE_BATCH_SIZE):
        unit_weights = rng.multinomial(len(units), probabilities, RESAMPLE_BATCH_SIZE)
        gains.append(_compute_gains(first, second, unit_weights[:, unit_indices].astype(float)))
    return float(np.var(gains)) * len(units) / (len(units) - 1), len(units) - 1


def _estimate_seed_variance(first: SeedCounts, second: SeedCounts) -> Variance:
    """Return the variance of the gain from the pooled variance between seeds."""
    weights = np.ones((1, len(first[0])))
    scores = [[_compute_weighted_score(weights, c)[0] for c in side] for side in (first, second)]
    degrees = len(first) + len(second) - 2
    pooled = sum(np.var(side) * len(side) for side in scores) / degrees
    return pooled * (1 / len(first) + 1 / len(second)), degrees


def _estimate_fold_variance(first: SeedCounts, second: SeedCounts, folds: Groups) -> Variance:
    """Return the jackknife variance of the gain over `folds`, which covers images and seeds."""
    is_kept = _get_group_indices(folds, len(first[0])) != np.arange(len(folds))[:, None]
    gains = _compute_gains(first, second, is_kept.astype(float))
    return float(np.var(gains)) * (len(folds) - 1), len(folds) - 1


def _compute_gains(first: SeedCounts, second: SeedCounts, weights: np.ndarray) -> np.ndarray:
    """Return the gain for each row of image `weights`."""
    first_score, second_score = (
        np.mean([_compute_weighted_score(weights, counts) for counts in side], 0)
        for side in (first, second)
    )
    return first_score - second_score


def _get_group_indices(groups: Groups, image_count: int) -> np.ndarray:
    """Return the index of each image's group."""
    group_indices = np.zeros(image_count, int)
    for index, group in enumerate(groups):
        group_indices[list(group)] = index
    return group_indices


def _compute_margin(variances: Sequence[Variance]) -> float:
    """Return the half-width of the confidence interval for a sum of estimated variances.

    This is Cochran and Cox's rule, which is conservative even for a variance from two seeds.
    """
    from scipy.special import stdtrit

    total = sum(variance for variance, _ in variances)
    weighted = sum(v * stdtrit(degrees, (1 + CONFIDENCE_LEVEL) / 2) for v, degrees in variances)
    return float(weighted / np.sqrt(total)) if total else 0.0


def _compute_weighted_score(weights: np.ndarray, counts: np.ndarray) -> np.ndarray:
    intersection, union = weights @ counts[:, 0], weights @ counts[:, 1]
    return (intersection / np.maximum(union, 1)).sum(1) / np.maximum((union > 0).sum(1), 1)
