"""Images, sounds, videos and volumes as people really save them, or as they get damaged."""

import struct
import tracemalloc
from contextlib import suppress
from pathlib import Path

import cv2
import nibabel
import numpy as np
import pytest
import soundfile
import tifffile
from PIL import Image

from onnxport.answers.generated import picture, write_video
from onnxport_runner import BadFile, BadModel
from onnxport_runner.network import AxisRange, Network, Tensor
from onnxport_runner.pipeline import Pipeline
from onnxport_runner.vocabulary import parse

AS_SEEN = {"kind": "decode_image", "alpha": "blend", "depth": "fit", "pages": "refuse"}
RELEASED = {"kind": "decode_image", "library": "pillow", "color": "rgb", "upright": True}
OPENCV = RELEASED | {"library": "opencv"}
SOUND = {"kind": "decode_audio", "rate": 16000}
VIDEO = [{"kind": "decode_video"}, {"kind": "sample_frames", "clips": 3}]
GRID = {"kind": "decode_grid"}
PHOTO = picture(24, 40)
GREY = PHOTO[..., 0]
INK = np.where(GREY > 128, 255, 0).astype(np.uint8)
NOISE = np.random.default_rng(0).uniform(-0.3, 0.3, 64000).astype(np.float32)


def read(source, *steps, network=None):
    return Pipeline(parse([*steps, {"kind": "run"}])).prepare(source, network=network)


def cut(name, share=0.7):
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(len(content) * share)])


def drawing(color=0):
    """Ink whose shape is only in the alpha channel."""
    return Image.fromarray(np.dstack([np.full((*INK.shape, 3), color, np.uint8), INK]))


def palette():
    image = Image.fromarray(INK // 255).convert("P")
    image.putpalette([0] * 6)
    image.info["transparency"] = 0
    return image


def saved(image, name, **options):
    image.save(name, **options)
    return name


TRANSPARENT = {
    "png": lambda: saved(drawing(), "a.png"),
    "grey": lambda: saved(drawing().convert("LA"), "a.png"),
    "palette": lambda: saved(palette(), "a.png"),
    "gif": lambda: saved(palette(), "a.gif", optimize=False),
    "webp": lambda: saved(drawing(), "a.webp", lossless=True, exact=True),
    "tiff": lambda: saved(drawing(), "a.tif"),
    "array": lambda: np.asarray(drawing()),
    "pillow": drawing,
}


@pytest.mark.parametrize("kind", TRANSPARENT)
def test_ink_on_transparency_is_seen_or_the_answer_says_that_it_is_not(kind):
    source = TRANSPARENT[kind]()
    seen = read(source, AS_SEEN)
    assert (seen.values[0] == 255 - INK[..., None]).all() and not seen.notes
    for decoder in (RELEASED, OPENCV):
        dropped = read(source, decoder)
        assert not dropped.values.any() and "transparency" in dropped.notes[0]


def test_white_ink_does_not_vanish_and_an_opaque_alpha_is_no_news():
    assert (read(drawing(255), AS_SEEN).values[0] == INK[..., None]).all()
    opaque = read(saved(Image.fromarray(PHOTO).convert("RGBA"), "a.png"), RELEASED)
    assert (opaque.values[0] == PHOTO).all() and not opaque.notes


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_grey_of_16_bits_gives_the_8_bit_image(suffix, bits):
    deep = (GREY / 255 * (2**bits - 1)).round().astype(np.uint16)
    cv2.imwrite(name := f"deep.{suffix}", deep)
    seen = read(name, AS_SEEN)
    assert (seen.values[0] == GREY[..., None]).all() and len(seen.notes) == (bits < 16)
    for decoder in (RELEASED, OPENCV):
        notes = read(name, decoder).notes
        assert "nearly black" in notes[0] if bits < 16 else not notes
    clipped = read(name, RELEASED | {"depth": "clip"})
    assert (clipped.values[0] == np.asarray(Image.open(name).convert("RGB"))).all()
    assert len(clipped.notes) == (bits > 8)


@pytest.mark.parametrize("suffix", ["png", "tif", "ppm"])
def test_colours_with_12_of_16_bits_are_not_answered_as_black(suffix):
    cv2.imwrite(name := f"deep.{suffix}", PHOTO[..., ::-1].astype(np.uint16) * 257)
    assert (read(name, AS_SEEN).values[0] == PHOTO).all()
    cv2.imwrite(name, PHOTO.astype(np.uint16) * 16)
    with pytest.raises(BadFile, match=r"12.*16 bits"):
        read(name, AS_SEEN)
    assert "nearly black" in read(name, RELEASED).notes[0]
    cv2.imwrite(name, PHOTO.astype(np.uint16))
    with pytest.raises(BadFile, match="16 bits"):
        read(name, AS_SEEN)


def test_tiffs_of_16_bits_that_pillow_misreads():
    deep = PHOTO.astype(np.uint16) * 257
    tifffile.imwrite("white.tif", 65535 - deep[..., 0], photometric="miniswhite")
    assert (read("white.tif", AS_SEEN).values[0, ..., 0] == GREY).all()
    assert "negative" in read("white.tif", RELEASED).notes[0]
    tifffile.imwrite("planes.tif", deep.transpose(2, 0, 1), photometric="rgb", planarconfig=2)
    with pytest.raises(BadFile, match="separate planes"):
        read("planes.tif", AS_SEEN)


@pytest.mark.parametrize("suffix", ["tif", "gif", "webp", "png"])
def test_further_pages_are_never_dropped_silently(suffix):
    first, *others = (Image.fromarray(picture(24, 40, seed)) for seed in range(3))
    name = saved(first, f"pages.{suffix}", save_all=True, append_images=others)
    with pytest.raises(BadFile, match="3 pages"):
        read(name, AS_SEEN)
    for decoder in (RELEASED, OPENCV, GRID | {"rank": 2, "channels": 3}):
        assert "3 pages" in read(name, decoder).notes[0]
    with Image.open(name) as image:
        image.seek(1)
        chosen = read(image, AS_SEEN)
        assert (chosen.values[0] == np.asarray(image.convert("RGB"))).all()
        assert "number 2" in chosen.notes[0] and image.tell() == 1


@pytest.mark.parametrize("format", ["MPO", "TIFF"])
def test_a_depth_map_or_a_preview_is_no_page(format):
    small = Image.fromarray(PHOTO[::2, ::2])
    small.encoderinfo = {"tiffinfo": {254: 1}}
    Image.fromarray(PHOTO).save("a.img", format, save_all=True, append_images=[small])
    seen = read("a.img", AS_SEEN)
    assert Image.open("a.img").n_frames == 2 and seen.input_size[0] == 40 and not seen.notes


def test_a_grid_of_other_channels_than_its_file_is_what_a_viewer_shows():
    values = read(saved(drawing(), "a.png"), GRID | {"rank": 2}).values
    assert (values[0, 0].T == 255 - INK).all()


@pytest.mark.parametrize("suffix", ["wav", "rf64", "aiff", "flac", "ogg", "mp3"])
def test_a_sound_that_is_cut_short_is_refused(suffix):
    soundfile.write(name := f"a.{suffix}", NOISE, 16000)
    np.testing.assert_allclose(read(name, SOUND).values[0], soundfile.read(name)[0], atol=1e-6)
    cut(name)
    with pytest.raises(BadFile, match="cut short"):
        read(name, SOUND)


@pytest.mark.parametrize("length", [0, 2048, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_whose_header_was_never_finished_is_whole(length):
    soundfile.write("a.wav", NOISE, 16000)
    content = bytearray(Path("a.wav").read_bytes())
    content[4:8] = content[40:44] = struct.pack("<I", length)
    Path("piped.wav").write_bytes(content)
    assert (read("piped.wav", SOUND).values == read("a.wav", SOUND).values).all()


@pytest.mark.parametrize("name", ["a.ogg", "a.mp3"])
def test_sounds_that_were_joined_as_bytes_are_refused(name):
    soundfile.write(name, NOISE, 16000)
    read(name, SOUND)
    Path(name).write_bytes(2 * Path(name).read_bytes())
    with pytest.raises(BadFile, match="several sounds"):
        read(name, SOUND)


def test_a_flac_or_an_mp3_without_a_count_is_read_to_its_end():
    soundfile.write("a.flac", NOISE, 16000)
    content = bytearray(Path("a.flac").read_bytes())
    content[22:26] = bytes(4)
    Path("a.flac").write_bytes(content)
    assert read("a.flac", SOUND).values.size == len(NOISE)

    soundfile.write("a.mp3", np.concatenate([NOISE[:8000], np.zeros(56000)]), 16000)
    content = Path("a.mp3").read_bytes()
    Path("a.mp3").write_bytes(content[content.index(content[:2], content.index(b"LAME")) :])
    assert len(soundfile.read("a.mp3")[0]) < 64000 <= read("a.mp3", SOUND).values.size


def test_floats_beyond_one_get_a_note_and_another_format_its_cure():
    soundfile.write("a.wav", NOISE / NOISE.max() * 13000, 16000, "FLOAT")
    assert "reach 1300" in read("a.wav", SOUND).notes[0] and not read(NOISE * 4, SOUND).notes
    Path("a.m4a").write_bytes(b"\0\0\0\x10ftypM4A \0\0\0\0" + bytes(200))
    with pytest.raises(BadFile, match=r"WAV.*ffmpeg -i sound\.m4a"):
        read("a.m4a", SOUND)


def taking(*shape, **ranges):
    return Network([Tensor("x", "float32", ["batch", *shape])], [], list, ranges)


def refused_unread(source, says, *steps, network=None):
    """Each source would take tens of megabytes."""
    with suppress(BadFile):  # The first reading imports libraries, which take as much.
        read(source, *steps, network=network)
    tracemalloc.start()
    try:
        with pytest.raises(BadFile, match=says):
            read(source, *steps, network=network)
        return tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_a_long_sound_is_refused_before_it_is_decoded():
    soundfile.write("long.flac", np.zeros(8000 * 900, np.int16), 8000)
    mel = {"kind": "log_mel", "length": 48000, "window": 4, "hop": 2, "filters": [[1, 1, 1]]}
    network, scale = taking("time", time=AxisRange(1, 48000)), {"kind": "standardize_sound"}
    says = r"900\.0 s.* 3 s"
    assert refused_unread("long.flac", says, SOUND, mel)
    assert refused_unread("long.flac", says, SOUND, scale, network=network)
    soundfile.write("just.wav", NOISE[:24000], 8000)
    assert read("just.wav", SOUND, scale, network=network).values.shape == (1, 48000)


def test_a_large_image_or_volume_is_refused_before_it_is_decoded():
    Image.new("L", (3000, 2000)).save("large.png")
    network = taking(3, "side", "side", side=AxisRange(1, 512))
    steps = [AS_SEEN, {"kind": "move_axis", "axis": -1, "to": 1}]
    assert refused_unread("large.png", "3000 x 2000 .* 1 to 512", *steps, network=network)
    resize = {"kind": "resize", "height": 9, "width": 9}
    assert read("large.png", AS_SEEN, resize, steps[1], network=network).input_size == (9, 9)

    nibabel.save(nibabel.Nifti1Image(np.zeros((99, 99, 99, 9), np.uint8), None), "large.nii.gz")
    assert refused_unread("large.nii.gz", "9 channels", GRID)
    network = taking(9, 32, 32, 32)
    assert refused_unread("large.nii.gz", "too large", GRID | {"channels": 9}, network=network)


@pytest.mark.parametrize("suffix", ["mp4", "mov", "avi", "mkv", "wmv", "mpg", "flv", "gif"])
def test_a_video_that_is_cut_short_is_refused(suffix):
    name, frames = f"a.{suffix}", [picture(48, 64, seed) for seed in range(20)]
    if suffix == "gif":
        first, *others = map(Image.fromarray, frames)
        first.save(name, save_all=True, append_images=others, duration=40)
    else:
        codec = {"wmv": "WMV2", "mpg": "PIM1", "flv": "FLV1"}.get(suffix, "mp4v")
        video = cv2.VideoWriter(name, cv2.VideoWriter.fourcc(*codec), 25, (64, 48))
        list(map(video.write, frames))
        video.release()
    assert read(name, *VIDEO).frame_count == 20
    cut(name)
    with pytest.raises(BadFile, match="cut short"):
        read(name, *VIDEO)


def test_a_live_recording_has_no_length_and_is_whole():
    write_video(Path("a.mkv"))
    content = bytearray(Path("a.mkv").read_bytes())
    segment = content.index(b"\x18\x53\x80\x67") + 4
    content[segment : segment + 8] = b"\x01" + b"\xff" * 7
    Path("a.mkv").write_bytes(content)
    assert read("a.mkv", *VIDEO).frame_count == 45
    cut("a.mkv")
    with pytest.raises(BadFile, match="cut short"):
        read("a.mkv", *VIDEO)


def test_an_opencv_with_wrong_colours_decodes_no_video(monkeypatch):
    write_video(Path("a.avi"))
    monkeypatch.setattr(cv2, "__version__", "4.12.0")
    with pytest.raises(BadModel, match=r"4\.13 or later"):
        read("a.avi", *VIDEO)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_a_volume_s_suffix_may_have_any_case_and_nan_is_named(kind):
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    kind(values, np.eye(4)).to_filename("a.nii.gz")
    assert (read(Path("a.nii.gz").rename("Mixed.Nii.Gz"), GRID).values == values).all()
    values[1, 1, 1] = np.nan
    with pytest.raises(BadFile, match=r"NaN.*\b1\b"):
        read(kind(values, np.eye(4)), GRID)
