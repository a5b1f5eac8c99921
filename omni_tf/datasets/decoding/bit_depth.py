"""Convert high-bit-depth images to 8 bits for a run that has no measured intensity range."""

import numpy as np

SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)


def infer_bit_depth(values: np.ndarray) -> int:
    """Return the smallest sensor bit depth that holds the integer `values`.

    A file declares 16 bits for all of them. Values that were scaled up from 8 bits are multiples
    of the scale factor, which identifies the depth even of a dark image.
    """
    maximum = int(values.max())
    depths = [depth for depth in SENSOR_BIT_DEPTHS if maximum < 2**depth]
    if maximum <= 255:
        return 8
    divisor = int(np.gcd.reduce(values, axis=None))
    if divisor % 257 == 0:
        return 16
    return max((depth for depth in depths if divisor % 2 ** (depth - 8) == 0), default=depths[0])


def convert_to_uint8(values: np.ndarray, bit_depth: int | None = None) -> np.ndarray:
    """Map the full scale of `bit_depth`, inferred by default, to 0..255. NaN becomes 0."""
    values = np.nan_to_num(values) if values.dtype.kind == "f" else values
    minimum, maximum = values.min(), values.max()
    if values.dtype.kind in "fb" and 0 <= minimum <= maximum <= 1 and not bit_depth:
        return np.rint(values * np.float32(255)).astype(np.uint8)
    if not 0 <= minimum <= maximum <= 65535 or (values.dtype.kind == "f" and np.any(values % 1)):
        raise ValueError(
            f"its values range from {minimum:g} to {maximum:g}, and the training images have 8 "
            "bits. Save it with integers from 0 to 65,535, or with floats from 0 to 1"
        )
    values = values.astype(np.uint16, copy=False)
    if not bit_depth or maximum >= 2**bit_depth:
        bit_depth = infer_bit_depth(values)
    if 8 <= bit_depth < 16:  # a shift inverts both `value << 4` and `value * 4095 / 255` exactly
        return (values >> (bit_depth - 8)).astype(np.uint8)
    return np.rint(values * np.float32(255 / (2**bit_depth - 1))).astype(np.uint8)
