from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image
from torchvision import transforms

import onnxport_runner
from helpers import IMAGES, Net, export, interface, metadata, run_file
from onnxport import Axis, Input, InputError, Pixels
from onnxport._support.arrays import ArrayStore
from onnxport.building.inputs.describe import plan_for
from onnxport.building.inputs.samples import read_samples

PHOTO = Image.fromarray(skimage.data.chelsea()[::4, ::4])
IMAGENET = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def read(path, pixels=None, shape=(3, 32, 48)):
    plan = plan_for(Input((Axis("batch"), *shape), pixels=pixels or Pixels()))
    return [sample.feed[0][0] for sample in read_samples(Path(path), plan, ArrayStore(Path()))]


def test_an_image_is_prepared_as_torchvision_does():
    PHOTO.save("cat.png")
    pixels = Pixels(mean=np.multiply(IMAGENET.mean, 255), std=np.multiply(IMAGENET.std, 255))
    wanted = IMAGENET(transforms.ToTensor()(transforms.Resize((32, 48))(PHOTO)))
    np.testing.assert_allclose(read("cat.png", pixels)[0], wanted, atol=1e-5)
    np.testing.assert_array_equal(read("cat.png", Pixels(bgr=True))[0], read("cat.png")[0][::-1])


def test_cropping_and_padding_keep_the_aspect():
    stripes = np.zeros((16, 64, 3), np.uint8)
    stripes[:, 20:44] = 200
    Image.fromarray(stripes).save("wide.png")
    assert (read("wide.png", Pixels(resize="crop"), (3, 8, 8))[0] == 200).all()
    (padded,) = read("wide.png", Pixels(resize="pad", mean=(50,)), (3, 64, 64))
    assert (padded[:, 16:] == 0).all() and (padded[:, :16, 20:44] == 150).all()


def test_a_folder_of_ordinary_images_gives_the_clean_file_s_values():
    grey = PHOTO.convert("L")
    grey.convert("RGB").save("clean.png")
    Path("photos/nested").mkdir(parents=True)
    grey.save("photos/grey.PNG", "png")
    grey.convert("RGBA").save("photos/with alpha ü 猫.png")
    grey.convert("P").save("photos/nested/palette.bmp")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save("photos/deep.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    grey.rotate(90, expand=True).save("photos/turned.png", exif=exif)
    for stray in (".DS_Store", "._grey.png", "Thumbs.db", "notes.txt"):
        Path("photos", stray).write_text("not an image")
    found = read("photos")
    assert len(found) == 5
    for values in found:
        np.testing.assert_array_equal(values, read("clean.png")[0])


def test_images_are_refused_where_their_preparation_is_unknown_or_they_are_damaged():
    PHOTO.save("cat.png")
    with pytest.raises(InputError, match="--pixels imagenet"):
        export(Net(), samples="cat.png")
    assert export(Net(), Input(IMAGES.shape, range=(0, 1)), samples="cat.png").verified
    Path("cut.png").write_bytes(Path("cat.png").read_bytes()[:500])
    with pytest.raises(InputError, match=r"cut\.png cannot be read"):
        export(Net(), samples="cut.png", pixels="imagenet")


@pytest.mark.parametrize("order", ["", "bgr"])
def test_a_file_can_take_decoded_images(order):
    model = Net().eval()
    result = export(model, pixels=f"imagenet {order}", input_format="uint8-nhwc", dynamic="2=h")
    assert result.inputs[0].dtype == "uint8"
    assert interface("model.onnx")["input"] == ["batch", "h", 16, 3]
    assert metadata("model.onnx")["layout"] == "NHWC"
    image = PHOTO.resize((16, 21))
    tensor = transforms.ToTensor()(image)
    with torch.no_grad():
        wanted = model(IMAGENET(tensor.flip(0) if order else tensor)[None])
    np.testing.assert_allclose(run_file("model.onnx", [np.asarray(image)])[0], wanted, atol=1e-5)


@pytest.mark.parametrize("words", ["imagenet crop=7", "std=0", "mean=0.5 std=0.2", "bgr", "rgba"])
def test_pixels_that_make_no_sense_are_refused(words):
    with pytest.raises(InputError, match="--pixels"):
        export(Net(), pixels=words)


def test_pixels_read_a_sample_and_an_input_as_a_person_sees_them():
    ink = np.asarray(PHOTO.convert("L"))
    Path("odd").mkdir()
    Image.fromarray(255 - ink).save("clean.png")
    Image.fromarray(np.dstack([0 * ink, ink])).save("odd/ink.png")
    for name in ("deep", "deep too"):
        Image.fromarray((255 - ink).astype(np.uint16) * 16).save(f"odd/{name}.png")
    for values in read("odd"):
        np.testing.assert_array_equal(values, read("clean.png")[0])
    result = export(Net(), pixels="0..1", samples="odd")
    assert sum("12 of its 16 bits" in notice for notice in result.notices) == 1
    predict = onnxport_runner.load("model.onnx")
    np.testing.assert_equal(predict("odd/ink.png"), predict("clean.png"))
    PHOTO.save("odd/pages.tif", save_all=True, append_images=[PHOTO])
    with pytest.raises(InputError, match=r"pages\.tif cannot be read: it has 2 pages"):
        read("odd")


def test_a_letterbox_is_centred_on_grey():
    cv2 = pytest.importorskip("cv2")
    PHOTO.save("cat.png")
    export(Net(), Input((Axis("batch"), 3, 64, 64)), pixels="0..255 letterbox")
    wanted = np.full((64, 64, 3), 114, np.float32)
    wanted[11:53] = cv2.resize(np.asarray(PHOTO), (64, 42))
    (own,) = onnxport_runner.load("model.onnx")("cat.png")["outputs"].values()
    np.testing.assert_array_equal(own, run_file("model.onnx", [wanted.transpose(2, 0, 1)])[0])
