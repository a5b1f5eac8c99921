"""Draws the images of walkthrough.md into the current directory, as example data."""

from pathlib import Path

from omni_tf.datasets.readers.demo.street import CLASSES, draw_street

DIRECTORIES = ["streets/images"] * 15 + ["more_streets"] * 100 + ["new_streets"] * 3

for directory in {*DIRECTORIES, "streets/masks"}:
    Path(directory).mkdir(parents=True, exist_ok=True)
for seed, directory in enumerate(DIRECTORIES):
    image, mask = draw_street(seed)
    image.save(f"{directory}/{seed:03}.png")
    if directory == "streets/images":
        mask.save(f"streets/masks/{seed:03}.png")
lines = ("{} {} {} {}\n".format(name, *color) for name, color in CLASSES.items())
Path("streets/classes.txt").write_text("".join(lines))
