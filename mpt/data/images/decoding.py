"""Decoding photos as a viewer shows them, whatever their mode and orientation."""

import contextlib
import io
import threading
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mpt.data.records.limits import MAX_ASPECT, MAX_PIXELS
from mpt.errors import InputError
from mpt.extras import require

if TYPE_CHECKING:
    from PIL.Image import Image

THREADS = 8  # that check images side by side
BLOCK_BYTES = 1 << 26  # glibc keeps smaller blocks of pixels for the thread that freed them
STRIP_ROWS = 256  # laid on white at a time, which takes three copies of them
_LARGE_IMAGE = threading.Lock()  # held for one of more than a thread's share of MAX_PIXELS


def open_image(image: Path | bytes, place: str, draft: bool = False) -> "Image":
    """An upright RGB image from a file or a file's content. `place` names it in errors.

    With `draft`, it is only searched for damage, a JPEG at an eighth of its size, and one pixel comes back.
    """
    require("PIL", "hf", "reading images")
    from PIL import Image, ImageOps, UnidentifiedImageError

    named = place if isinstance(image, bytes) or place == str(image) else f"{place}: {image}"
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit
    Image.core.set_block_size(BLOCK_BYTES)
    try:
        with Image.open(io.BytesIO(image) if isinstance(image, bytes) else image) as opened:
            short, long = sorted(opened.size)
            if short * long > MAX_PIXELS or long > MAX_ASPECT * short:
                raise Image.DecompressionBombError(f"it is {opened.width:,} by {opened.height:,} pixels")
            if draft:
                opened.draft(None, (1, 1))
            large = opened.width * opened.height > MAX_PIXELS // THREADS
            with _LARGE_IMAGE if large else contextlib.nullcontext():
                ImageOps.exif_transpose(opened, in_place=True)
                with contextlib.closing(opened):  # frees its pixels before another thread has its turn
                    return _as_rgb(opened.crop((0, 0, 1, 1)) if draft else opened)
    except FileNotFoundError:
        raise InputError(
            f"{named}: there is no such image. Paths are relative to the file that lists them."
        ) from None
    except UnidentifiedImageError:
        raise InputError(f"{named}: this is not an image that Pillow reads. Replace or remove it.") from None
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{named}: the image is too large ({error}). The limit is {MAX_PIXELS // 10**6} megapixels, and "
            f"one side of {MAX_ASPECT} times the other. Scale it down, or crop it."
        ) from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(f"{named}: the image cannot be decoded ({error}). Replace or remove it.") from None


def _as_rgb(image: "Image") -> "Image":
    from PIL import Image

    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):  # `convert` would clip these at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # `convert` would show whatever colour lies under clear pixels
        flat = Image.new("RGB", image.size)
        for top in range(0, image.height, STRIP_ROWS):
            strip = image.crop((0, top, image.width, min(top + STRIP_ROWS, image.height))).convert("RGBA")
            flat.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip), (0, top))
        return flat
    return image.convert("RGB")
