"""Images: the one form in which they are stored, sent and trained, and how messages refer to them.

A stored image is upright RGB within `model.max_image_pixels`, as PNG or JPEG, so no server or
processor has a rotation, transparency or palette left to read in its own way. It is named by its
hash. Rows, messages and log entries carry only that name, and `pipeline/blobs.py` keeps the bytes.
"""

import asyncio
import base64
import hashlib
import io
import math
import struct
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from rollstream.schemas.config import MAX_PIXELS, MAX_SOURCE_PIXELS
from rollstream.schemas.errors import InputError, TaskError
from rollstream.schemas.messages import Message

MAX_FILE_MIB = 64
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
IMAGE_PARTS = ("image", "image_url", "input_image")
OTHER_MEDIA = ("video", "video_url", "videos", "audio", "audio_url", "input_audio", "audios")
NO_OTHER_MEDIA = "Video and audio are not supported"
# How a data URL begins, and a PNG, JPEG, GIF or WebP file in bare base64.
ENCODED = ("data:", "iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")

_ORIENTATION = 0x0112


class Image(NamedTuple):
    hash: str
    data: bytes


def digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def reference(image_hash: str) -> dict[str, str]:
    """The part of a message's content that stands for an image."""
    return {"type": "image", "hash": image_hash}


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS


def hashes_in(prompt: str | list[Message]) -> list[str]:
    """The hashes of the images that these messages show, in order."""
    contents = () if isinstance(prompt, str) else (each.get("content") for each in prompt)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [part["hash"] for part in parts if is_image_part(part) and "hash" in part]


def value_of_part(part: Mapping[str, Any]) -> Any:
    """The image in a part as OpenAI, transformers or Qwen write it. None: it only marks a place."""
    values = (part.get(key) for key in ("image", "image_url", "url", "path", "bytes"))
    return next((value for value in values if value is not None), None)


def is_decoded(value: Any) -> bool:
    """Whether it is one of Pillow's images, which is asked without importing Pillow."""
    return hasattr(value, "getbands")


def file_bytes(value: Any, folder: Path | None) -> bytes:
    """The file that a path, base64 text, `datasets` image or Pillow image stands for.

    Paths count from `folder`. Without one, none is read.
    """
    if isinstance(value, Mapping):
        value = value.get("bytes") or value_of_part(value)
        return file_bytes(value, folder)
    if is_decoded(value):
        with _decoding():
            return _saved(_as_rgb(_loaded(value)), "PNG")
    if isinstance(value, str) and value.startswith(ENCODED):
        try:
            value = base64.b64decode(value.rpartition(",")[2])
        except ValueError as error:
            raise InputError(f"is not base64: {error}.") from None
    elif isinstance(value, str | PurePath):
        value = _read(str(value), folder)
    if not isinstance(value, bytes):
        raise InputError(f"is {value!r:.60}. Give a path, bytes, a data URL or a Pillow image.")
    if len(value) > MAX_FILE_MIB << 20:
        raise InputError(f"is over the limit of {MAX_FILE_MIB} MiB.")
    return value


def prepared(file: bytes, max_pixels: int) -> Image:
    """The image in its stored form, which may be the file itself. Animations keep one frame."""
    with _decoding(), _opened(file) as picture:
        pixels = math.prod(_loaded(picture).size)
        # Metadata can make a file larger than its pixels.
        if not _is_plain(picture) or pixels > max_pixels or len(file) > 4 * pixels + 2**16:
            kind = "JPEG" if picture.format in ("JPEG", "MPO") else "PNG"
            file = _saved(_bounded(_as_rgb(picture), max_pixels), kind)
    return Image(digest(file), file)


def decoded(data: bytes) -> Any:
    """A stored image as one of Pillow's, which decodes its pixels when they are first used."""
    return _opened(data)


def kind_of_file(data: bytes) -> str:
    return "png" if data.startswith(b"\x89PNG") else "jpeg"


def data_url(data: bytes) -> str:
    return f"data:image/{kind_of_file(data)};base64,{base64.b64encode(data).decode()}"


def save_images(folder: Path, images: Mapping[str, bytes]) -> list[Path]:
    """Writes each image to a file that is named by its hash, and returns the files."""
    files = []
    for image_hash, data in images.items():
        file = folder / f"{image_hash}.{kind_of_file(data)}"
        files.append(file)
        # A loss of power may have left the name without the contents.
        if not file.exists() or file.read_bytes() != data:
            folder.mkdir(parents=True, exist_ok=True)
            # The evaluator and two of the learner's threads may write one image at the same time.
            partial = file.with_suffix(f".{uuid.uuid4().hex}")
            partial.write_bytes(data)
            partial.replace(file)
    return files


def _read(place: str, folder: Path | None) -> bytes:
    place = place.strip().removeprefix("file://")
    if "://" in place:
        raise InputError(f"is the URL {place!r:.100}. URLs are not fetched: download the image.")
    if folder is None:
        raise InputError(f"is {place!r:.100}, and no file is read from here. Send a data URL.")
    try:
        path = folder / Path(place).expanduser()
        if not path.is_file():
            raise InputError(f"is missing: there is no file {str(path)!r:.300}.")
        with path.open("rb") as file:
            return file.read(min(path.stat().st_size, (MAX_FILE_MIB << 20) + 1))
    except (OSError, RuntimeError) as error:
        raise InputError(f"cannot be read: {error!s:.300}.") from None


def _opened(file: bytes) -> Any:
    try:
        import PIL.Image
    except ImportError:
        raise InputError("needs the `images` extra: pip install pillow") from None
    warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)
    try:
        return PIL.Image.open(io.BytesIO(file), formats=FORMATS)
    except PIL.Image.DecompressionBombError:
        raise _too_many_pixels() from None
    except PIL.UnidentifiedImageError:
        raise InputError(f"is damaged, or none of {', '.join(FORMATS)}.") from None


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    # Pillow's decoders raise all of these for a damaged file.
    except (OSError, SyntaxError, ValueError, EOFError, TypeError, struct.error) as error:
        raise InputError(f"is damaged: {error}.") from None


def _loaded(picture: Any) -> Any:
    if math.prod(picture.size) > MAX_SOURCE_PIXELS:
        raise _too_many_pixels()
    picture.load()
    return picture


def _too_many_pixels() -> InputError:
    return InputError(f"has more pixels than the limit of {MAX_SOURCE_PIXELS:,}.")


def _is_plain(picture: Any) -> bool:
    is_upright = picture.getexif().get(_ORIENTATION, 1) == 1
    is_rgb = picture.mode == "RGB" and not picture.has_transparency_data
    return is_upright and is_rgb and picture.format in ("PNG", "JPEG")


def _as_rgb(picture: Any) -> Any:
    import PIL.Image
    import PIL.ImageOps

    picture = PIL.ImageOps.exif_transpose(picture)
    # Pillow also gives the mode "I" to an array of plain integers.
    if picture.mode.startswith("I;16") or (picture.mode == "I" and picture.getextrema()[1] > 255):
        # Pillow would cut 16-bit values off at 255, which is white.
        picture = picture.convert("I").point(lambda value: value / 257)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    white = PIL.Image.new("RGBA", picture.size, "white")
    return PIL.Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")


def _bounded(picture: Any, max_pixels: int) -> Any:
    scale = math.sqrt(max_pixels / math.prod(picture.size))
    if scale >= 1:
        return picture
    return picture.resize([max(1, int(side * scale)) for side in picture.size])


def _saved(picture: Any, kind: str) -> bytes:
    file, picture.info = io.BytesIO(), {}
    picture.save(file, kind, quality=95, subsampling=0)
    return file.getvalue()


@dataclass(eq=False)
class Attachment:
    """An image that goes with a request to a server."""

    hash: str
    data: bytes
    is_uploaded: bool = False
    """The group's server has been sent it, and knows it by its hash."""
    uploading: asyncio.Lock = field(default_factory=asyncio.Lock)


class GroupImages:
    """The images that a group's conversations show: its row's, and those that its episodes add."""

    def __init__(self, of_row: Mapping[str, bytes], max_pixels: int = MAX_PIXELS) -> None:
        self._max_pixels = max_pixels
        self._known = {each: Attachment(each, data) for each, data in of_row.items()}
        """Each image, under its own hash and under that of the file that it was made from."""

    def shown_in(self, prompt: str | list[Message]) -> list[Attachment]:
        return [self._named(each) for each in hashes_in(prompt)] if self._known else []

    def add(self, value: Any, *, reads_files: bool = True) -> Attachment:
        """`value` is an image in any form that a row's may have, or a message's part with one."""
        if isinstance(value, Mapping) and "hash" in value:
            return self._named(value["hash"])
        try:
            file = file_bytes(value, Path() if reads_files else None)
            source = digest(file)
            if source not in self._known:
                image = prepared(file, self._max_pixels)
                self._known[source] = self._known.setdefault(image.hash, Attachment(*image))
        except InputError as error:
            raise TaskError(f"An image {error}") from None
        return self._known[source]

    def with_references(self, messages: Any, *, reads_files: bool = True) -> Any:
        """The messages, with a reference for each image. `normalise` checks the rest of them."""
        if not _has_images(messages):
            return messages

        def referring(part: Any) -> Any:
            if not is_image_part(part):
                return part
            return reference(self.add(part, reads_files=reads_files).hash)

        return [
            each | {"content": list(map(referring, parts))} if (parts := _parts(each)) else each
            for each in messages
        ]

    async def referring(self, messages: Any, *, reads_files: bool = True) -> Any:
        """Does what `with_references` does, without holding up the event loop."""
        if not _has_images(messages):
            return messages
        return await asyncio.to_thread(self.with_references, messages, reads_files=reads_files)

    def with_data_urls(self, prompt: str | list[Message]) -> str | list[Message]:
        """The prompt with each image as a data URL, as any client of OpenAI's API takes it."""
        if isinstance(prompt, str) or not _has_images(prompt):
            return prompt

        def spelt_out(part: dict[str, Any]) -> dict[str, Any]:
            if not is_image_part(part):
                return part
            url = data_url(self._named(part["hash"]).data)
            return {"type": "image_url", "image_url": {"url": url}}

        return [
            each | {"content": list(map(spelt_out, parts))} if (parts := _parts(each)) else each
            for each in prompt
        ]

    def _named(self, image_hash: Any) -> Attachment:
        if not isinstance(image_hash, str) or image_hash not in self._known:
            raise TaskError(f"This task has no image with the hash {image_hash!r:.60}.")
        return self._known[image_hash]


def _parts(message: Any) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, dict) else None
    return content if isinstance(content, list | tuple) else ()


def _has_images(messages: Any) -> bool:
    listed = messages if isinstance(messages, list | tuple) else ()
    return any(is_image_part(part) for each in listed for part in _parts(each))
