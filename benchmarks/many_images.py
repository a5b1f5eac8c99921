"""Times the phases of `distill` on many small generated images, for docs/scaling.md.

    python benchmarks/many_images.py --counts 20000 200000

The images exceed the cache budget, so they are streamed. The network is tiny, so the per-image
overhead dominates.
"""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import tyro
from commands import run_cli, write_labeled, write_unlabeled

SIZE = (32, 48)


def main(counts: Sequence[int] = (20_000, 200_000)) -> None:
    print("| images | start and index, s | label and select, s | train, s | peak MB |")
    for count in counts:
        with tempfile.TemporaryDirectory() as temp_name:
            temp_dir, run = Path(temp_name), Path(temp_name) / "run"
            os.environ.update(OMNI_TF_CACHE=str(temp_dir / "cache"), OMNI_TF_CACHE_GB="0.05")
            data = write_labeled(temp_dir / "data", SIZE, 8, train=16, val=4)
            run_cli("train", "--run", run, "--data", data, "--width", 4, "--steps", 100)
            unlabeled = write_unlabeled(temp_dir / "unlabeled", SIZE, count)
            flags = "--unlabeled", unlabeled, "--views", 2, "--keep", count // 20
            timing = run_cli("distill", "--run", run, *flags)
            start, end = timing.find_timestamp("labeling"), timing.find_timestamp("learns from")
            cells = start, end - start, timing.seconds - end, timing.megabytes
            print(f"| {count:,} | {' | '.join(f'{cell:,.0f}' for cell in cells)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
