"""A record's images: taken out of its columns and messages, and put back in as references."""

import logging
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from rollstream.common import media
from rollstream.common.vision import refusal_of_images
from rollstream.pipeline.sources.columns import CONVERSATIONS, PROMPTS, folded
from rollstream.pipeline.sources.values import parse_json, quoted
from rollstream.schemas.config import MAX_PIXELS, ModelConfig
from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import Message, as_messages, text_part

log = logging.getLogger(__name__)

COLUMNS = ("image", "images")
MARKER = "<image>"
# What an image part becomes while a prompt is handled as text.
PLACE = f"<{uuid.uuid4().hex}>"
IN_A_REPLY = "an assistant turn has an image, which no model can write."

# Not any scheme: docker:// names a container's image.
_URL = re.compile(r"\s*(https?|file|ftp|s3|gs|hf|zip)://", re.I)
_IMAGE_FILE = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|heic|avif|svg)\W*\Z", re.I)
_MEDIA_FILE = re.compile(r"\.(mp[34]|m4a|mov|avi|mkv|webm|wav|flac|ogg|opus)\W*\Z", re.I)


class ImageSettings(NamedTuple):
    max_pixels: int = MAX_PIXELS
    refusal: Callable[[], str] = str
    """Why the model takes no images, or "". It is asked only once a row seems to have one."""
    is_blind_on_purpose: bool = False
    """The config says so, with `model.images = false`."""


ANY_IMAGES = ImageSettings()


def image_settings(model: ModelConfig) -> ImageSettings:
    """The settings for reading rows that this model will be shown."""

    @cache
    def refusal() -> str:
        if reason := refusal_of_images(model):
            log.warning("Columns such as `image` are not shown to the model: %s", reason)
        return reason

    return ImageSettings(model.max_image_pixels, refusal, model.images is False)


class Found(NamedTuple):
    image: media.Image
    source_hash: str
    """Of the file as it was given. Unlike the image's own, no encoder or setting changes it."""


def take_images(
    record: Any, prompt_column: str, settings: ImageSettings, folder: Path
) -> tuple[Any, list[Found]]:
    """The record without its images, and those in the prompt's order."""
    if not isinstance(record, Mapping):
        return record, []
    changes: dict[Any, Any] = {}
    in_columns: list[tuple[str, Any]] = []
    in_parts: list[tuple[str, Any]] = []
    for column, value in record.items():
        name = folded(str(column))
        if name in COLUMNS and (values := _image_values(value, settings, folder)):
            in_columns += [(column, each) for each in values]
            changes[column] = None
        elif name in media.OTHER_MEDIA and _is_other_media(value) and not settings.refusal():
            raise InputError(f"{media.NO_OTHER_MEDIA}. Remove the column {quoted(column)}.")
        elif (
            isinstance(value, list)
            and name in _prompt_columns(record, prompt_column)
            and (values := list(_values_in_parts(value)))
        ):
            in_parts += [(column, each) for each in values]
            changes[column] = list(map(_with_bare_parts, value))
    if not changes:
        return record, []
    if refusal := settings.refusal():
        raise InputError(f"it has an image, and {refusal}")
    found = [
        _prepared(value, f"image {number} of {quoted(column)}", settings, folder)
        for number, (column, value) in enumerate(in_parts or in_columns, 1)
    ]
    rest = {key: changes.get(key, value) for key, value in record.items()}
    return {key: value for key, value in rest.items() if changes.get(key, True)}, found


def saved_images(hashes: list[str], settings: ImageSettings, folder: Path) -> dict[str, bytes]:
    """The images that a line in `folder` refers to. A run keeps them in rollouts/images/."""
    if hashes and (refusal := settings.refusal()):
        raise InputError(f"it has an image, and {refusal}")
    images, places = {}, (folder / "images", folder.absolute().parent / "rollouts" / "images")
    for name in dict.fromkeys(hashes):
        if not (isinstance(name, str) and re.fullmatch("[0-9a-f]{32}", name)):
            raise InputError(f"it has an image whose hash is {name!r:.60}.")
        files = [place / f"{name}.{kind}" for place in places for kind in ("png", "jpeg")]
        file = next(filter(Path.exists, files), files[0])
        images[name] = _prepared(file, f"its image {name}", settings, Path()).image.data
    return images


def _prompt_columns(record: Mapping[Any, Any], prompt_column: str) -> tuple[str, ...]:
    usual = (*PROMPTS, folded(prompt_column))
    is_among_them = any(folded(str(k)) in usual and v is not None for k, v in record.items())
    return usual if is_among_them else CONVERSATIONS


def with_references(prompt: str | list[Message], hashes: list[str]) -> str | list[Message]:
    """The images take the places of parts or markers, or else lead the first user message."""
    if not hashes:
        if isinstance(prompt, list) and any(PLACE in each["content"] for each in prompt):
            raise InputError('a message has an image part, and there is no "images" column.')
        return prompt
    messages = as_messages(prompt)
    asking = [each for each in messages if each["role"] != "assistant"]
    if any(PLACE in each["content"] for each in messages if each["role"] == "assistant"):
        raise InputError(IN_A_REPLY)
    mark = PLACE if any(PLACE in each["content"] for each in asking) else MARKER
    places = sum(each["content"].count(mark) for each in asking)
    if not places and (first := next((m for m in asking if m["role"] == "user"), None)):
        first["content"], places = mark * len(hashes) + first["content"], len(hashes)
    if places != len(hashes):
        what = "image parts" if mark == PLACE else f"{MARKER} markers"
        raise InputError(f"it has {len(hashes)} images, and its prompt has {places} {what}.")
    references = map(media.reference, hashes)
    for message in asking:
        if mark in message["content"]:
            pieces = re.split(f"({mark})", message["content"])
            message["content"] = [
                next(references) if piece == mark else text_part(piece)
                for piece in filter(None, pieces)
            ]
    return messages


def refuse_bare_markers(
    prompt: str | list[Message], record: Mapping[Any, Any], settings: ImageSettings
) -> None:
    """For a row without images. A marker is text, unless a column shows that one was meant."""
    texts = [prompt] if isinstance(prompt, str) else [each["content"] for each in prompt]
    markers = sum(text.count(MARKER) for text in texts)
    if not markers:
        return
    for column, value in record.items():
        values = _listed(value)
        is_empty = folded(str(column)) in COLUMNS and not values
        has_files = any(isinstance(each, str) and _is_file_name(each) for each in values)
        if (is_empty or has_files) and not settings.refusal():
            cause = "is empty" if is_empty else 'is not read as images: rename it to "images"'
            raise InputError(
                f"it has 0 images, and its prompt has {markers} {MARKER} markers. "
                f"{quoted(column)} {cause}."
            )
        if has_files and not settings.is_blind_on_purpose:
            raise InputError(
                f"its {MARKER} marker stands for the file in {quoted(column)}, and "
                f"{settings.refusal()} To train without the images, set model.images = false."
            )


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        # A list or an object in a cell of a CSV file.
        with suppress(InputError):
            value = parse_json(value)
    if hasattr(value, "tolist") and not _is_pixels(value):
        value = value.tolist()
    values = list(value) if isinstance(value, list | tuple) else [value]
    # pandas marks an empty cell with NaN.
    filled = (each for each in values if not isinstance(each, float | None))
    return [each for each in filled if not isinstance(each, str) or each.strip()]


def _is_pixels(value: Any) -> bool:
    return getattr(value, "ndim", 0) == 3


def _is_file_name(text: str) -> bool:
    return MARKER not in text and bool(_IMAGE_FILE.search(text))


def _is_other_media(value: Any) -> bool:
    """Whether the value is media, and not a title, id or flag in a column of such a name."""
    for each in _listed(value):
        if isinstance(each, str):
            if _URL.match(each) or _MEDIA_FILE.search(each) or _IMAGE_FILE.search(each):
                return True
        elif not isinstance(each, int):
            return True
    return False


def _image_values(value: Any, settings: ImageSettings, folder: Path) -> list[Any]:
    """The images in a column, or none if it only has such a name, as for a container's image."""
    values = _listed(value)
    sources = [media.value_of_part(each) if isinstance(each, Mapping) else each for each in values]
    if any(isinstance(each, bytes) or media.is_decoded(each) for each in sources):
        return values
    texts = (os.fspath(each) for each in sources if isinstance(each, str | os.PathLike))
    # An array is then refused by name, and not passed over.
    is_image = any(_names_an_image(text, folder) for text in texts) or any(map(_is_pixels, sources))
    return values if is_image and not settings.refusal() else []


def _names_an_image(text: str, folder: Path) -> bool:
    if text.startswith(media.ENCODED) or _URL.match(text) or _IMAGE_FILE.search(text):
        return True
    place = os.path.join(folder, text)
    return ("/" in text and os.path.isdir(os.path.dirname(place))) or os.path.isfile(place)


def _parts(message: Any) -> list[Any]:
    content = message.get("content") if isinstance(message, dict) else None
    return content if isinstance(content, list) else []


def _values_in_parts(messages: list[Any]) -> Iterator[Any]:
    for message in messages:
        for part in filter(media.is_image_part, _parts(message)):
            value = media.value_of_part(part)
            if value is not None:
                yield value


def _with_bare_parts(message: Any) -> Any:
    parts = _parts(message)
    if not parts:
        return message
    return message | {
        "content": [{"type": "image"} if media.is_image_part(p) else p for p in parts]
    }


def _prepared(value: Any, name: str, settings: ImageSettings, folder: Path) -> Found:
    try:
        file = media.file_bytes(value, folder)
        return Found(media.prepared(file, settings.max_pixels), media.digest(file))
    except InputError as error:
        raise InputError(f"{name} {error}") from None
