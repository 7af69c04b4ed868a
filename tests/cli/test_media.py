"""Picture and sound files, good and bad."""

import sys
from functools import partial

import numpy as np
import pytest

from exportkit.cli.media import read_picture, read_sound
from exportkit.errors import InputError

Image = pytest.importorskip("PIL.Image")
soundfile = pytest.importorskip("soundfile")

RATE = 16000
ORIENTATION = 0x0112
NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, (RATE, 2))
PIXELS = np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)
read_speech = partial(read_sound, sampling_rate=RATE)


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P"])
def test_a_picture_comes_in_rgb(tmp_path, mode):
    picture = Image.fromarray(PIXELS).convert(mode)
    picture.save(tmp_path / "a.png")
    assert np.array_equal(read_picture(tmp_path / "a.png"), picture.convert("RGB"))


@pytest.mark.parametrize(("mode", "name"), [("RGBA", "a.png"), ("LA", "a.png"), ("RGBA", "a.gif")])
def test_a_drawing_on_a_transparent_ground_lies_on_white(tmp_path, mode, name):
    picture = Image.new("RGBA", (2, 1))
    picture.putpixel((0, 0), (0, 0, 0, 255))
    picture.convert(mode).save(tmp_path / name)
    assert np.asarray(read_picture(tmp_path / name)).tolist() == [[[0, 0, 0], [255, 255, 255]]]


def test_a_picture_of_16_bits_keeps_its_shades(tmp_path):
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(tmp_path / "a.png")
    assert np.array_equal(np.asarray(read_picture(tmp_path / "a.png"))[..., 0], PIXELS[..., 0])
    Image.fromarray(PIXELS[..., 0].astype(np.float32)).save(tmp_path / "a.tiff")
    with pytest.raises(InputError, match="32 bits"):
        read_picture(tmp_path / "a.tiff")


def test_a_picture_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    Image.fromarray(PIXELS).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(read_picture(tmp_path / "a.png"), np.rot90(PIXELS, -1))


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_a_truncated_picture_is_refused(tmp_path, name):
    Image.fromarray(PIXELS).save(tmp_path / name)
    halve(tmp_path / name)
    with pytest.raises(InputError, match="truncated"):
        read_picture(tmp_path / name)


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_a_sound_comes_as_one_channel(tmp_path, name):
    soundfile.write(tmp_path / name, NOISE, RATE)
    samples = read_speech(tmp_path / name)
    assert samples.dtype == np.float32
    np.testing.assert_allclose(samples, NOISE.mean(axis=1), atol=1e-4)


def test_a_sound_written_to_a_pipe_is_not_taken_for_truncated(tmp_path):
    path = tmp_path / "a.wav"
    soundfile.write(path, NOISE, RATE)
    header, _, rest = path.read_bytes().partition(b"data")
    path.write_bytes(header + b"data\xff\xff\xff\xff" + rest[4:])
    assert len(read_speech(path)) == RATE


def test_another_sampling_rate_is_refused(tmp_path):
    soundfile.write(tmp_path / "a b.wav", NOISE, 44100)
    with pytest.raises(InputError, match=r"44100 Hz.*16000 Hz.*ffmpeg -i '.*a b.wav' -ar 16000"):
        read_speech(tmp_path / "a b.wav")


@pytest.mark.parametrize("name", ["a.wav", "a.aiff", "a.flac", "a.ogg", "a.mp3"])
def test_a_truncated_sound_is_refused(tmp_path, name):
    soundfile.write(tmp_path / name, np.tile(NOISE, (5, 1)), RATE)
    assert len(read_speech(tmp_path / name)) == 5 * RATE
    halve(tmp_path / name)
    with pytest.raises(InputError, match="truncated"):
        read_speech(tmp_path / name)


@pytest.mark.parametrize(("samples", "message"), [([], "no samples"), ([0.0, np.nan], "not finite")])
def test_a_sound_needs_samples_that_are_numbers(tmp_path, samples, message):
    soundfile.write(tmp_path / "a.wav", np.array(samples), RATE, "FLOAT")
    with pytest.raises(InputError, match=message):
        read_speech(tmp_path / "a.wav")


@pytest.mark.parametrize("read", [read_picture, read_speech])
def test_what_is_no_media_file_is_refused(tmp_path, read):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("Neither a picture nor a sound.")
    for name, message in {
        "missing": "There is no",
        "empty": "is empty",
        "text": "onvert it",
        ".": "Can't open",
    }.items():
        with pytest.raises(InputError, match=message):
            read(tmp_path / name)


@pytest.mark.parametrize(
    ("read", "module", "extra"), [(read_picture, "PIL.Image", "image"), (read_speech, "soundfile", "audio")]
)
def test_a_missing_library_is_named_with_its_extra(tmp_path, monkeypatch, read, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"exportkit\[{extra}\]"):
        read(tmp_path / "a")
