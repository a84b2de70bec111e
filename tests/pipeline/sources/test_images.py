import base64
import json
import re
import struct
import subprocess
import sys
import zlib

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from rollstream.common.media import decoded, digest, hashes_in, reference
from rollstream.pipeline.sources import ImageSettings, image_settings, read_rows, to_rows
from rollstream.schemas.config import ModelConfig
from rollstream.schemas.config.rollout import DataConfig
from rollstream.schemas.errors import InputError
from rollstream.schemas.messages import Row
from tests.support.vision import as_file, picture

RED, BLUE = as_file(picture("red")), as_file(picture("blue"), "JPEG")
URL = "data:image/jpeg;base64," + base64.b64encode(BLUE).decode()


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return [{"role": "user", "content": parts[0] if isinstance(parts[0], str) else list(parts)}]


BETWEEN = user(text("Is "), reference(digest(RED)), text(" like "), reference(digest(BLUE)))
LEADING = user(reference(digest(RED)), reference(digest(BLUE)), text("Alike?"))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/red.png").write_bytes(RED)
    (tmp_path / "pictures/blue.jpg").write_bytes(BLUE)
    return tmp_path


def row_of(record, settings=ImageSettings(), **config):  # noqa: B008
    [row] = to_rows([record], DataConfig(**config), images=settings)
    return row


def from_file(path, *records, settings=ImageSettings()):  # noqa: B008
    if records:
        path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return list(read_rows([str(path)], DataConfig(), images=settings))


def stored(image, **settings):
    [data] = row_of({"prompt": "p", "image": image}, ImageSettings(**settings)).images.values()
    return decoded(data)


PATHS = ["pictures/red.png", "pictures/blue.jpg"]
BARE = {"type": "image"}


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"prompt": user("Is <image> like <image>"), "images": PATHS}, BETWEEN),
        ({"problem": "Is <image> like <image>", "images": PATHS}, BETWEEN),
        ({"prompt": user(text("Is "), BARE, text(" like "), BARE), "images": PATHS}, BETWEEN),
        ({"prompt": user("Alike?"), "images": [{"path": PATHS[0]}, {"image": URL}]}, LEADING),
        ({"prompt": "Alike?", " Images": PATHS, "image": None}, LEADING),
        (
            {"prompt": "Alike?", "images": [base64.b64encode(x).decode() for x in (RED, BLUE)]},
            LEADING,
        ),
        ({"prompt": "Alike?", "images": json.dumps([{"path": f" {x} "} for x in PATHS])}, LEADING),
        (
            {
                "messages": user(
                    {"type": "image", "image": PATHS[0]},
                    {"type": "image_url", "image_url": {"url": URL}},
                    text("Alike?"),
                )
            },
            LEADING,
        ),
    ],
)
def test_verls_and_trls_layouts_give_the_same_references(folder, record, prompt):
    [row] = from_file(folder / "train.jsonl", record | {"answer": "no"})
    assert (row.prompt, row.answer) == (prompt, "no")
    assert row.images == {digest(RED): RED, digest(BLUE): BLUE}
    assert not any(row.extra.values())


def test_every_container_gives_the_same_row(folder):
    record = {"prompt": user("Is <image> like <image>"), "answer": "no"}
    [expected] = from_file(folder / "a.jsonl", record | {"images": PATHS})
    as_bytes = record | {"images": [{"bytes": RED, "path": None}, {"bytes": BLUE, "path": "x.jpg"}]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([as_bytes]), folder / "a.parquet")
    cell = json.dumps(PATHS).replace('"', '""')
    (folder / "a.csv").write_text(f'prompt,images,answer\nIs <image> like <image>,"{cell}",no\n')
    dataset = datasets.Dataset.from_list([as_bytes])
    dataset = dataset.cast_column("images", datasets.List(datasets.Image()))
    dataset.save_to_disk(folder / "saved")
    dataset.to_parquet(folder / "hub/train.parquet")
    found = [row for name in ("a.parquet", "a.csv", "saved") for row in from_file(folder / name)]
    found += from_file(f"hf:{folder / 'hub'}")
    for records in (dataset, dataset.to_iterable_dataset(), [record | {"images": [RED, BLUE]}]):
        found += to_rows(records, DataConfig())
    assert len(found) == 7
    for row in found:
        assert (row.prompt, row.images, row.extra) == (BETWEEN, expected.images, {})
    # Rows that were taken out of a dataset hold decoded images, whose pixels are kept.
    pictures = map(decoded, row_of(dataset[0]).images.values())
    assert [each.tobytes() for each in pictures] == [decoded(x).tobytes() for x in (RED, BLUE)]


def test_templates_and_system_prompts_keep_the_images_places():
    record = {"prompt": user(text("Is "), BARE), "image": RED}
    row = row_of(record, prompt_template="Q: {prompt} red?", system_prompt="Be brief.")
    asked = user(text("Q: Is "), reference(digest(RED)), text(" red?"))
    assert row.prompt == [{"role": "system", "content": "Be brief."}, *asked]


def test_a_rows_id_follows_its_file_and_not_its_stored_size():
    small, whole = (
        row_of({"prompt": "p", "image": as_file(picture(size=(64, 64)))}, ImageSettings(n))
        for n in (1024, 4096)
    )
    assert small.images.keys() != whole.images.keys()
    assert small.digest == whole.digest
    assert row_of({"prompt": "p", "image": RED}).digest != whole.digest


def test_a_photo_is_turned_upright():
    upright, exif = picture(size=(24, 40)), Image.Exif()
    exif[0x0112] = 6
    found = stored(as_file(upright.transpose(Image.Transpose.ROTATE_90), exif=exif))
    assert found.tobytes() == upright.tobytes() and not found.getexif()


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 0)), "PNG", (255, 255, 255)),
        (Image.new("L", (8, 8), 90), "PNG", (90, 90, 90)),
        (Image.fromarray(np.full((8, 8), 90 * 257, np.uint16)), "PNG", (90, 90, 90)),
        (Image.new("I", (8, 8), 90), "TIFF", (90, 90, 90)),
        (Image.new("RGB", (8, 8), "blue").convert("P"), "GIF", (0, 0, 255)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "TIFF", (255, 0, 0)),
        (Image.new("RGB", (8, 8), "blue"), "BMP", (0, 0, 255)),
    ],
)
def test_every_mode_becomes_rgb_on_white(image, kind, colour):
    found = stored(as_file(image, kind))
    assert (found.mode, found.format, found.getpixel((3, 3))) == ("RGB", "PNG", colour)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_large_image_is_scaled_down_once(kind):
    found = stored(as_file(picture(size=(200, 100)), kind), max_pixels=5000)
    assert (found.size, found.format) == ((100, 50), kind)
    file = found.fp.getvalue()
    assert stored(file, max_pixels=5000).fp.getvalue() == file


def claiming(width, height):
    """A small PNG whose header promises more pixels than it has, so that decoding would fail."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return RED[:12] + header + struct.pack(">I", zlib.crc32(header)) + RED[33:]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"image": "pictures/none.png"}, 'image 1 of "image" is missing: .*none.png'),
        ({"image": "pictures/none"}, "is missing"),
        ({"images": [PATHS[0], "cut.png"]}, 'image 2 of "images" is damaged'),
        ({"image": "text.png"}, "is damaged, or none of PNG"),
        ({"image": "bomb.png"}, "more pixels than the limit of 67,108,864"),
        ({"image": "larger-bomb.png"}, "more pixels than the limit of 67,108,864"),
        ({"image": "huge.png"}, "over the limit of 64 MiB"),
        ({"image": "http://127.0.0.1:1/red.png"}, "URLs are not fetched"),
        ({"image": "data:image/png;base64,a"}, "not base64"),
        (
            {"prompt": "<image> <image>", "image": PATHS[0]},
            "1 images, and its prompt has 2 <image>",
        ),
        ({"prompt": "<image> What?", "images": []}, '0 images, .* 1 <image> .*"images" is empty'),
        ({"prompt": user("<image> What?"), "image": None}, '"image" is empty'),
        ({"prompt": "<image> What?", "image_path": PATHS[0]}, '"image_path" is not read as images'),
        ({"images": str(["red.png", "blue.jpg"])}, "is missing"),
        ({"prompt": user(BARE, text("What?"))}, 'image part, and there is no "images" column'),
        ({"prompt": user(reference("0" * 32), text("What?"))}, 'no "images" column'),
        (
            {"prompt": user({"type": "video", "video": "a.mp4"})},
            "Video and audio are not supported",
        ),
        ({"videos": ["a.mp4"]}, 'Video and audio are not supported. Remove the column "videos"'),
        (
            {
                "prompt": [*user("Draw"), {"role": "assistant", "content": [BARE]}],
                "image": PATHS[0],
            },
            "an assistant turn has an image",
        ),
    ],
)
def test_a_bad_image_names_its_row(folder, record, message):
    (folder / "cut.png").write_bytes(RED[:200])
    (folder / "text.png").write_text("<html>")
    (folder / "bomb.png").write_bytes(claiming(10_000, 10_000))
    (folder / "larger-bomb.png").write_bytes(claiming(100_000, 100_000))
    with (folder / "huge.png").open("wb") as file:
        file.truncate(65 << 20)
    good = {"prompt": "p", "image": PATHS[0]}
    with pytest.raises(InputError, match=re.escape("a.jsonl, row 2: ") + ".*" + message):
        from_file(folder / "a.jsonl", good, {"prompt": "p"} | record)


def test_a_damaged_image_in_a_dataset_names_its_row():
    rows = [{"prompt": "p", "image": {"bytes": each, "path": None}} for each in (RED, RED[:99])]
    dataset = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    with pytest.raises(InputError, match=r'row 2: image 1 of "image" is damaged'):
        list(to_rows(dataset, DataConfig()))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (decoded(RED[:200]), "is damaged"),
        (decoded(claiming(9000, 9000)), "has more pixels"),
        (np.zeros((8, 8, 3), np.uint8), "is array"),
        ([np.zeros((8, 8, 3), np.uint8)], "is array"),
    ],
)
def test_a_bad_image_in_python_names_its_row(image, message):
    with pytest.raises(InputError, match=f'row 1: image 1 of "image" {message}'):
        row_of({"prompt": "p", "image": image})


def test_other_columns_of_these_names_stay_columns(folder):
    for value in ("python:3.11-slim", "ghcr.example/org/task:v1", "docker://a", 7, {"w": 3}):
        asked = "Use docker run <image>"
        assert row_of({"prompt": asked, "image": value}) == Row(asked, None, {"image": value})
    others = {"images": [], "video": "How to tie a knot", "audio": False}
    assert row_of({"prompt": "p"} | others) == Row("p", None, others)
    assert hashes_in(row_of({"prompt": "The tag <image> is obsolete."}).prompt) == []


def test_a_model_for_text_keeps_paths_as_columns_and_refuses_pixels(folder):
    for_text = ImageSettings(refusal=lambda: "the model has no vision tower.")
    record = {"prompt": "p", "image": PATHS[0], "audio": "a.wav"}
    [row] = from_file(folder / "a.jsonl", record, settings=for_text)
    assert row == Row("p", None, {"image": PATHS[0], "audio": "a.wav"}, "a")
    assert row_of({"prompt": "<image>", "image": None}, for_text).prompt == "<image>"
    with pytest.raises(InputError, match="it has an image, and the model has no vision tower"):
        row_of({"prompt": "p", "image": RED}, for_text)


def test_a_question_about_a_picture_is_trained_blind_only_on_purpose(tiny_model):
    record, path = {"prompt": "<image> How many?", "image": "a.png"}, str(tiny_model)
    with pytest.raises(InputError, match=r"no vision tower.*set model\.images = false"):
        row_of(record, image_settings(ModelConfig(path=path)))
    row = row_of(record, image_settings(ModelConfig(path=path, images=False)))
    assert row.prompt == record["prompt"]


def test_only_images_need_pillow():
    program = """
import sys
sys.modules["PIL"] = None
import rollstream.cli, workers.rollout
from rollstream.pipeline.sources import to_rows
from rollstream.schemas.config.rollout import DataConfig
for row in to_rows([{"prompt": "text"}, {"prompt": "p", "image": b"x"}], DataConfig()):
    print(row.prompt)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "text\n"
    assert "row 2: image 1" in done.stderr and "needs the `images` extra" in done.stderr
