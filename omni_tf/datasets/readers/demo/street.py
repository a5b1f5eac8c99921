"""Draw a street scene in one-point perspective, with its mask.

The world is in meters: x to the right of the camera, y up from the road, z ahead.
"""

import colorsys
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

CLASSES = {
    "sky": (70, 130, 180),
    "building": (110, 110, 110),
    "road": (128, 64, 128),
    "sidewalk": (244, 35, 232),
    "vegetation": (107, 142, 35),
    "car": (0, 0, 142),
    "person": (220, 20, 60),
    "sign": (220, 220, 0),
}
HEIGHT, WIDTH = 128, 192
OVERSAMPLING = 3
NEAR, FAR = 1.5, 70.0

# Zenith color, horizon color, light color, and visibility in meters.
WEATHER_PRESETS = (
    ((60, 120, 215), (185, 215, 240), (1.05, 1.02, 0.95), 400),  # clear
    ((150, 158, 170), (210, 212, 216), (0.85, 0.87, 0.9), 200),  # overcast
    ((75, 80, 150), (250, 165, 95), (0.98, 0.76, 0.62), 250),  # sunset
    ((185, 190, 195), (205, 207, 208), (0.85, 0.86, 0.86), 55),  # fog
    ((18, 24, 62), (70, 75, 125), (0.42, 0.46, 0.64), 200),  # dusk
    ((115, 165, 215), (250, 228, 190), (1.08, 0.98, 0.82), 150),  # morning
)
GLASS, TIRE, WHITE = (45, 62, 82), (22, 22, 25), (232, 232, 225)

Vector = Sequence[float] | np.ndarray
Point = tuple[float, float, float]


def draw_street(seed: int) -> tuple[Image.Image, Image.Image]:
    return _StreetRenderer(np.random.default_rng(seed)).render_scene()


class _StreetRenderer:
    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, self.uniform = rng, rng.uniform
        height, width = HEIGHT * OVERSAMPLING, WIDTH * OVERSAMPLING
        self.center = (width * rng.uniform(0.3, 0.7), height * rng.uniform(0.42, 0.62))
        self.focal_length = width * rng.uniform(0.6, 0.85)
        self.camera_height = rng.uniform(1.5, 2.3)
        *colors, self.visibility = WEATHER_PRESETS[rng.integers(len(WEATHER_PRESETS))]
        zenith, self.haze, light = np.array(colors)
        self.light = light * rng.uniform(0.85, 1.12)
        self.curbs = {side: side * rng.uniform(2.4, 5.0) for side in (-1, 1)}
        self.facades = {side: x + side * rng.uniform(2.0, 4.0) for side, x in self.curbs.items()}
        self.leaf_hue = rng.choice([0.3, 0.25, 0.21, 0.1])

        gradient = np.minimum(np.arange(height) / self.center[1], 1)[:, None, None]
        sky = Image.fromarray((zenith + gradient * (self.haze - zenith)).astype(np.uint8))
        self.image, self.mask = sky.resize((width, height)), Image.new("L", (width, height))
        self.drawers = ImageDraw.Draw(self.image, "RGBA"), ImageDraw.Draw(self.mask)

    def render_scene(self) -> tuple[Image.Image, Image.Image]:
        self.draw_clouds()
        self.draw_ground()
        for left in range(-70, 70, 9):
            top, wall = self.uniform(6, 20), self.sample_color((0, 0.15), 0.3, 0.75)
            self.draw_facade(left, left + 9, FAR, top, wall)
        for side in (-1, 1):
            self.draw_buildings(side)
        for _, draw, x, z in sorted(self.sample_objects(), key=lambda item: -item[0]):
            draw(x, z)
        image = self.image.reduce(OVERSAMPLING)
        image = image.filter(ImageFilter.GaussianBlur(self.uniform(0, 0.5)))
        noise = self.rng.normal(0, self.uniform(1, 5), (HEIGHT, WIDTH, 1))
        image = Image.fromarray(np.clip(np.asarray(image) + noise, 0, 255).astype(np.uint8))
        return image, self.mask.resize((WIDTH, HEIGHT), Image.Resampling.NEAREST)

    def sample_color(
        self, hues: tuple[float, float], saturation: float, value: float
    ) -> np.ndarray:
        hsv = self.uniform(*hues) % 1, saturation * self.uniform(0.3, 1.2), self.uniform(0.55, 1.15)
        return 255 * value * np.array(colorsys.hsv_to_rgb(hsv[0], min(hsv[1], 1), hsv[2]))

    def draw_polygon(self, label: str, color: Vector, points: Sequence[Point]) -> None:
        (center_x, center_y), scale = self.center, self.focal_length
        corners = [
            (center_x + scale * x / z, center_y + scale * (self.camera_height - y) / z)
            for x, y, z in points
        ]
        transmittance = math.exp(-points[0][2] / self.visibility)
        shaded = self.haze + transmittance * (self.light * color - self.haze)
        self.drawers[0].polygon(corners, tuple(min(255, int(level)) for level in shaded.tolist()))
        self.drawers[1].polygon(corners, list(CLASSES).index(label))

    def draw_rectangle(self, label: str, color: Vector, x: Vector, y: Vector, z: Vector) -> None:
        """Draw an axis-aligned rectangle. Two of x, y and z are ranges, and one is a value."""
        order = [(0, 0, 0), (-1, 0, 0), (-1, -1, -1), (0, -1, -1)]
        if len(x) == 1:
            order = [(0, 0, 0), (0, -1, 0), (0, -1, -1), (0, 0, -1)]
        self.draw_polygon(label, color, [(x[i], y[j], z[k]) for i, j, k in order])

    def draw_disc(
        self, label: str, color: Vector, center: Point, radius: float, sides: int = 14
    ) -> None:
        angles = [math.tau * corner / sides for corner in range(sides)]
        x, y, z = center
        points = [(x + radius * math.sin(a), y + radius * math.cos(a), z) for a in angles]
        self.draw_polygon(label, color, points)

    def draw_clouds(self) -> None:
        tint = (*np.clip(245 * self.light, 0, 255).astype(int).tolist(), 60)
        for _ in range(self.rng.integers(7)):
            middle = self.uniform(0, self.image.width), self.uniform(0, 0.7 * self.center[1])
            for x, y in self.rng.normal(middle, (28, 5), (7, 2)):
                self.drawers[0].ellipse((x - 35, y - 10, x + 35, y + 10), tint)

    def draw_ground(self) -> None:
        left, right = self.curbs.values()
        paving = self.sample_color((0.02, 0.14), 0.25, 0.78)
        asphalt = self.sample_color((0.55, 0.7), 0.1, 0.45)
        grass = self.sample_color((0.2, 0.3), 0.7, 0.5)
        edges = np.arange(FAR + 2, NEAR - 1, -1.5)
        for far, near in pairwise(edges):
            depth, lawn = (near, far), grass * self.uniform(0.93, 1.07)
            self.draw_rectangle("vegetation", lawn, (-99, 99), [0], depth)
            for side, curb in self.curbs.items():
                slab = paving * self.uniform(0.93, 1.07)
                self.draw_rectangle("sidewalk", slab, (curb, self.facades[side]), [0], depth)
                self.draw_rectangle("sidewalk", 1.2 * paving, (curb, curb + side * 0.2), [0], depth)
            surface = asphalt * self.uniform(0.98, 1.02)
            self.draw_rectangle("road", surface, (left, right), [0], depth)
        middle = (left + right) / 2
        for z in np.arange(self.uniform(NEAR, 5), FAR, 6):
            self.draw_rectangle("road", WHITE, (middle - 0.07, middle + 0.07), [0], (z, z + 2.5))
        if self.rng.random() < 0.25:
            z = self.uniform(5, 12)
            for x in np.arange(left + 0.4, right - 0.6, 1):
                self.draw_rectangle("road", WHITE, (x, x + 0.5), [0], (z, z + 2.5))

    def draw_facade(self, left: float, right: float, z: float, top: float, wall: Vector) -> None:
        self.draw_rectangle("building", wall, (left, right), (0, top), [z])
        for x in np.arange(min(left, right) + 1, max(left, right) - 1.5, 2.6):
            for y in np.arange(1, top - 2, 3):
                self.draw_rectangle("building", GLASS, (x, x + 1.2), (y, y + 1.5), [z])

    def draw_buildings(self, side: int) -> None:
        """Draw the houses and gardens along one side, from far to near."""
        x, far, garden_probability = self.facades[side], FAR, self.uniform(0, 0.6)
        while far > NEAR:
            near, top = max(NEAR, far - self.uniform(6, 14)), self.uniform(4, 14)
            if self.rng.random() < garden_probability:
                self.draw_tree(x + side * self.uniform(1.5, 4), far - 1)
            else:
                hues = (-0.02, 0.16) if self.rng.random() < 0.8 else (0.3, 0.7)
                wall = self.sample_color(hues, 0.45, 0.85)
                self.draw_facade(x, x + side * 12, near, top, 0.8 * wall)
                self.draw_rectangle("building", wall, [x], (0, top), (near, far))
                self.draw_rectangle("building", 0.6 * wall, [x], (top - 0.4, top), (near, far))
                for z in np.arange(near + 0.8, far - 1.6, 2.4):
                    for y in np.arange(0.9, top - 2, 2.9):
                        pane = GLASS if self.rng.random() < 0.85 else (255, 225, 150)
                        self.draw_rectangle("building", pane, [x], (y, y + 1.5), (z, z + 1.2))
            far = near

    def sample_objects(self) -> list[tuple[float, Callable[[float, float], None], float, float]]:
        """Return the distance, draw method, x and z of each object on the street."""
        left, right = self.curbs.values()
        objects: list[tuple[float, Callable[[float, float], None], float, float]] = []
        for z in self.uniform(5.5, 10) + 5.5 * self.rng.permutation(4)[: self.rng.integers(1, 4)]:
            objects.append((z, self.draw_car, self.uniform(left + 1, right - 1), z))
        for draw, max_count, near, far in (
            (self.draw_tree, 4, 8, 35),
            (self.draw_person, 5, 4.5, 9),
            (self.draw_sign, 3, 5.5, 10),
        ):
            for z in self.uniform(near, far, self.rng.integers(1, max_count)):
                side = int(self.rng.choice([-1, 1]))
                x = self.curbs[side] + side * self.uniform(0.3, 1.2)
                if draw == self.draw_person and self.rng.random() < 0.5:  # crossing the street
                    x = self.uniform(left, right)
                objects.append((z, draw, x, z))
        return objects

    def draw_tree(self, x: float, z: float) -> None:
        top, spread = self.uniform(3.4, 5.5), self.uniform(0.45, 0.8)
        self.draw_rectangle("vegetation", (78, 58, 42), (x - 0.16, x + 0.16), (0, top), [z])
        leaves = self.sample_color((self.leaf_hue - 0.03, self.leaf_hue + 0.03), 0.9, 0.6)
        for dx, dy in self.rng.normal(0, spread, (22, 2)):
            color = leaves * (self.uniform(0.75, 1.2) + 0.12 * dy)
            self.draw_disc("vegetation", color, (x + dx, top + dy, z), self.uniform(0.45, 0.9))

    def draw_car(self, x: float, z: float) -> None:
        color, half_width = self.sample_color((0, 1), 0.8, 0.88), self.uniform(0.82, 0.98)
        top = self.uniform(1.35, 1.55) if self.rng.random() < 0.75 else self.uniform(1.9, 2.4)
        side = x - np.sign(x) * half_width  # the flank that faces the camera
        left, right = x - half_width, x + half_width
        draw_panel = partial(self.draw_rectangle, "car")
        draw_panel(TIRE, [side], (0, 0.5), (z + 2.8, z + 3.5))
        draw_panel(0.75 * color, [side], (0.25, 0.95), (z, z + 4))
        draw_panel(0.85 * color, (left, right), [0.95], (z, z + 4))
        draw_panel(GLASS, [side + np.sign(x) * 0.1], (0.95, top - 0.06), (z + 0.2, z + 2.8))
        draw_panel(1.1 * color, (left + 0.16, right - 0.16), [top], (z + 0.2, z + 2.6))
        for shade, inset, low, high in (color, 0, 0.9, top), (GLASS, 0.12, 1.0, top - 0.1):
            foot, roof = half_width - inset, half_width - inset - 0.16
            corners = [(-foot, low), (foot, low), (roof, high), (-roof, high)]
            self.draw_polygon("car", shade, [(x + dx, y, z) for dx, y in corners])
        draw_panel(color, (left, right), (0.25, 0.95), [z])
        draw_panel(WHITE, (x - 0.25, x + 0.25), (0.42, 0.55), [z])
        lamp = (255, 245, 200) if x < -1 else (215, 30, 30)
        for direction in (-1, 1):
            tire_span = x + direction * half_width, x + direction * (half_width - 0.28)
            draw_panel(TIRE, tire_span, (0, 0.27), [z])
            lamp_span = x + direction * (half_width - 0.05), x + direction * (half_width - 0.4)
            draw_panel(lamp, lamp_span, (0.68, 0.85), [z])

    def draw_person(self, x: float, z: float) -> None:
        height, stride = self.uniform(1.55, 1.95), self.uniform(0, 0.14)
        trousers = self.sample_color((0.55, 0.7), 0.6, 0.35)
        coat = self.sample_color((0, 1), 0.9, 0.85)
        for direction in (-1, 1):
            leg = [(0, 0.5), (0.22, 0.5), (0.2 + stride, 0), (0.04 + stride, 0)]
            arm = [(0, 0.85), (0.24, 0.84), (0.36, 0.47), (0.24, 0.45), (0, 0.47)]
            for color, outline in (trousers, leg), (coat, arm):
                points = [(x + direction * dx, y * height, z) for dx, y in outline]
                self.draw_polygon("person", color, points)
        skin = self.sample_color((0.04, 0.09), 0.55, 0.8)
        self.draw_disc("person", skin, (x, 0.92 * height, z), 0.14)

    def draw_sign(self, x: float, z: float) -> None:
        top, sides = self.uniform(2.4, 3.0), int(self.rng.choice([3, 4, 14]))
        self.draw_rectangle("sign", (125, 128, 132), (x - 0.08, x + 0.08), (0, top), [z])
        color = ((210, 35, 35), (30, 80, 195), (240, 195, 30))[self.rng.integers(3)]
        self.draw_disc("sign", color, (x, top, z), 0.75, sides)
        self.draw_disc("sign", WHITE, (x, top, z), 0.38, sides)
