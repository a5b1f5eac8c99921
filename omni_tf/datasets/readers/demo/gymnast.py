"""Draw a front-facing person in a random pose, with LSP's joints."""

import numpy as np
from PIL import Image, ImageDraw

BASE_SIZE, OVERSAMPLING = 96, 3
# By limb: its three joints from the body outwards, its side in the image, its two lengths.
LEGS = (((2, 1, 0), -1, (0.2, 0.2)), ((3, 4, 5), 1, (0.2, 0.2)))
ARMS = (((8, 7, 6), -1, (0.16, 0.15)), ((9, 10, 11), 1, (0.16, 0.15)))
NECK, HEAD_TOP = 12, 13


def draw_gymnast(seed: int) -> tuple[Image.Image, np.ndarray]:
    """Return the image, and the x and y of each joint."""
    rng = np.random.default_rng([seed, 14])
    points = _sample_pose(rng)
    points = (points - points.min(0)) * BASE_SIZE * rng.uniform(0.65, 0.8)
    size = np.maximum(points.max(0) + 16, 56).round().astype(int)
    points += (size - points.max(0)) * rng.uniform(0.35, 0.65, 2)

    background = rng.uniform(90, 230, 3) + rng.normal(0, 22, (5, 5, 3))
    image = Image.fromarray(np.uint8(background.clip(0, 255)))
    image = image.resize(tuple(OVERSAMPLING * size), Image.Resampling.BICUBIC)
    draw, positions = ImageDraw.Draw(image), [tuple(p) for p in OVERSAMPLING * (points + 0.5)]
    shirt, trousers = (tuple(rng.integers(0, max_level, 3).tolist()) for max_level in (256, 110))
    skin = tuple((np.array([235, 180, 140]) * rng.uniform(0.4, 1)).astype(int).tolist())
    for joints, _, _ in LEGS:
        draw.line([positions[n] for n in joints], trousers, 6 * OVERSAMPLING, joint="curve")
        draw.circle(positions[joints[2]], 3 * OVERSAMPLING, "white")
    draw.polygon([positions[n] for n in (2, 3, 9, NECK, 8)], shirt)
    for (shoulder, elbow, wrist), _, _ in ARMS:
        draw.line([positions[elbow], positions[wrist]], skin, 4 * OVERSAMPLING)
        draw.line([positions[shoulder], positions[elbow]], shirt, 5 * OVERSAMPLING)
        draw.circle(positions[wrist], 2.5 * OVERSAMPLING, skin)
    center = np.mean([positions[NECK], positions[HEAD_TOP]], 0)
    diameter = np.hypot(*np.diff(positions[NECK:], axis=0)[0])
    draw.circle(tuple(center), diameter / 2, skin, "black", OVERSAMPLING)
    return image.reduce(OVERSAMPLING), points


def _sample_pose(rng: np.random.Generator) -> np.ndarray:
    points = np.zeros((14, 2))
    points[[2, 3, 8, 9]] = (-0.06, 0), (0.06, 0), (-0.11, -0.3), (0.11, -0.3)
    points[[NECK, HEAD_TOP]] = (0, -0.33), (rng.uniform(-0.04, 0.04), -0.5)
    for limbs, max_angle, max_bend in (LEGS, 1.0, 0.8), (ARMS, 2.6, 1.4):
        for (root, middle_joint, end), side, lengths in limbs:
            angle = rng.uniform(0, max_angle)  # 0 points straight down
            bones = (middle_joint, root), (end, middle_joint)
            for (joint, parent), length in zip(bones, lengths, strict=True):
                direction = np.array([side * np.sin(angle), np.cos(angle)])
                points[joint] = points[parent] + length * direction
                angle += rng.uniform(-max_bend, max_bend)
    rotation = rng.uniform(-0.4, 0.4)
    cos, sin = np.cos(rotation), np.sin(rotation)
    return points @ np.array([[cos, sin], [-sin, cos]])
