import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image, ImageOps

from medsearch_jax.data import DataOptions, as_sample, from_arrays, load
from medsearch_jax.data.formats.readers import find_reader, read_image
from medsearch_jax.data.preprocessing.pipeline import Preprocessing
from medsearch_jax.errors import UserError
from tests.data.volumes import write_dicom


def read_pixels(path):
    return read_image([str(path)]).pixels


def make_ct_slice(rng):
    image = rng.normal(-1000, 20, (16, 16))
    image[4:12, 4:12] = rng.normal(40, 60, (8, 8))
    image[0] = -3024
    return image.astype(np.int16)


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "P"])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_grey_is_grey_however_it_is_stored(save, noise, mode, suffix):
    grey = noise(9, 7)
    path = save(f"x.{suffix}", Image.fromarray(grey).convert(mode))
    np.testing.assert_array_equal(read_pixels(path), grey[None, ..., None])


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("x.png", "u2", {}),
        ("x.bmp", "u1", {}),
        ("x.tif", ">u2", {"compression": "lzw"}),
        ("x.tif", "i2", {}),
        ("x.tif", "i4", {}),
        ("x.tif", "f8", {}),
    ],
)
def test_values_are_preserved(save, rng, name, dtype, options):
    values = rng.integers(0, 30_000, (9, 7)).astype(dtype)
    np.testing.assert_array_equal(read_pixels(save(name, values, **options))[0, ..., 0], values)


def test_16_bit_colour_keeps_its_low_byte(tmp_path, save, rng):
    colour = rng.integers(0, 4096, (9, 7, 3), dtype=np.uint16)
    (tmp_path / "x.png").write_bytes(imagecodecs.png_encode(colour))
    planar = save("x.tif", np.moveaxis(colour, -1, 0), photometric="rgb", planarconfig="separate")
    for path in (tmp_path / "x.png", planar):
        np.testing.assert_array_equal(read_pixels(path)[0], colour)


def test_tiff_pages_are_slices(save, noise):
    stack = noise(5, 9, 7)
    for page in stack:
        appended = save("appended.tif", page, append=True)
    for path in (appended, save("whole.tif", stack)):
        np.testing.assert_array_equal(read_pixels(path)[..., 0], stack)


def test_exif_orientation_is_applied(save, noise):
    exif = Image.Exif()
    exif[0x0112] = 6
    grey = noise(9, 7)
    np.testing.assert_array_equal(read_pixels(save("x.png", grey, exif=exif))[0, ..., 0], np.rot90(grey, -1))


def test_dicom_is_rescaled_and_white_is_high(tmp_path, rng):
    stored = rng.integers(0, 4096, (3, 8, 8), dtype=np.uint16)
    tags = {"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": -1024, "PixelSpacing": [0.5, 0.7]}
    ct = read_image([str(write_dicom(tmp_path / "IM0001", stored, **tags))])
    np.testing.assert_array_equal(ct.pixels[..., 0], stored.astype(int) - 1024)
    assert (ct.units, ct.pixels.dtype, ct.spacing[1:]) == ("hounsfield", np.int16, (0.5, 0.7))
    inverted = write_dicom(tmp_path / "x.dcm", stored[0], "MONOCHROME1", 12, Modality="CR")
    np.testing.assert_array_equal(read_pixels(inverted)[0, ..., 0], 4095 - stored[0])


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (pydicom.uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (pydicom.uid.JPEG2000Lossless, lambda pixels: imagecodecs.jpeg2k_encode(pixels, codecformat="J2K")),
    ],
)
def test_compressed_dicom_gives_the_same_pixels(tmp_path, rng, syntax, encode):
    plain = write_dicom(tmp_path / "plain.dcm", stored := rng.integers(0, 4096, (32, 32), dtype=np.uint16))
    file = pydicom.dcmread(plain)
    file.PixelData = pydicom.encaps.encapsulate([bytes(encode(stored))])
    file.file_meta.TransferSyntaxUID = syntax
    file.save_as(tmp_path / "compressed.dcm")
    np.testing.assert_array_equal(read_pixels(tmp_path / "compressed.dcm"), read_pixels(plain))


def test_dicom_patients_stay_together_and_unnamed(tmp_path, rng):
    for i in range(30):
        pixels = rng.integers(0, 4096, (8, 8), dtype=np.uint16)
        write_dicom(tmp_path / "data" / "ab"[i % 2] / f"{i}.dcm", pixels, PatientID=f"Secret{i // 3}")
    data = load(tmp_path / "data", cache_dir=tmp_path / "cache")
    patients = [int(name[2:-4]) // 3 for name in data.names]
    assert len(set(zip(patients, data.split, strict=True))) == 10
    assert not any(b"Secret" in path.read_bytes() for path in (tmp_path / "cache").rglob("*.*"))


def test_ct_keeps_its_units_and_padding_does_not_set_the_range(rng):
    images = [make_ct_slice(rng) for _ in range(10)]
    data = from_arrays(images, masks=[image > -500 for image in images])
    assert (data.schema.intensity, data.schema.low) == ("hounsfield", (-1024,))
    np.testing.assert_array_equal(data.image(3)[..., 0], images[3])


def test_scans_whose_scale_varies_are_normalized_per_scan(rng):
    images = rng.random((40, 12, 12))
    scales = np.ones(40)
    scales[rng.integers(40)] = 1000
    labels = np.arange(40) % 2
    scaled = from_arrays(images * scales[:, None, None], labels=labels)
    plain = from_arrays(images, labels=labels, options=DataOptions(intensity="per_scan"))
    np.testing.assert_allclose(scaled.pixels, plain.pixels, atol=1e-5)
    assert from_arrays(images, labels=labels).schema.intensity == "fixed"


def test_ct_beside_another_modality_keeps_its_units(tmp_path, rng, disc):
    for case in range(4):
        volumes = {
            f"imagesTr/c{case}_0000": make_ct_slice(rng),
            f"imagesTr/c{case}_0001": rng.random((16, 16)) * 10**case,
            f"labelsTr/c{case}": disc().astype(np.uint8),
        }
        for name, voxels in volumes.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(voxels[..., None], np.eye(4)), tmp_path / f"{name}.nii.gz")
    data = load(tmp_path)
    assert data.schema.hounsfield_channels == (0,)
    assert data.pixels[:, 0].min() == -3024 and data.pixels[:, 1].max() < 1.1


def test_ct_mixed_with_8_bit_images_is_refused(rng, noise):
    with pytest.raises(UserError, match=r"mixes CT.*--intensity=per_scan"):
        from_arrays([make_ct_slice(rng), noise(), make_ct_slice(rng), noise()], labels=[0, 1, 0, 1])


def test_mixed_images_load_as_prepare_gives_them(noise):
    images = [noise(20, 30), noise(10, 15, 3), noise(40, 60).astype(np.uint16) * 200, noise(21, 29)]
    data = from_arrays(images, labels=[0, 1, 0, 1], options=DataOptions(image_size=12))
    assert (data.schema.shape, data.schema.channels, data.schema.intensity) == ((8, 12), 3, "per_scan")
    for row, image in enumerate(images):
        np.testing.assert_array_equal(data.schema.prepare(as_sample(image))[0], data.image(row))


def test_classification_images_are_capped_and_segmentation_images_are_not(noise):
    images = [noise(500, 400) for _ in range(4)]
    assert from_arrays(images, labels=[0, 1, 0, 1]).shapes.tolist() == [[320, 256]] * 4
    assert from_arrays(images, masks=[x > 99 for x in images]).shapes.tolist() == [[500, 400]] * 4


def test_all_bad_files_are_listed_together(tmp_path, save, noise, disc):
    names = ["good.png", "short.png", "nan.tif", "size.png", "gone.png", "text.jpg", "huge.png"]
    for name in names:
        save(name)
        save(f"m/{name}.png", disc(8 if name == "size.png" else 16))
    (tmp_path / "short.png").write_bytes((tmp_path / "short.png").read_bytes()[:150])
    save("nan.tif", np.full((16, 16), np.nan))
    (tmp_path / "gone.png").unlink()
    (tmp_path / "text.jpg").write_text("<html>")
    save("huge.png", Image.new("1", (8100, 8100)))
    (tmp_path / "m.csv").write_text("image,mask\n" + "".join(f"{name},m/{name}.png\n" for name in names))
    with pytest.raises(UserError) as error:
        load(tmp_path / "m.csv")
    lines = str(error.value).splitlines()[1:]
    causes = ["truncated", "NaN", "8x8 and the image's 16x16", "missing", "not the image", "limit"]
    for line, name, cause in zip(lines, names[1:], causes, strict=True):
        assert name in line and cause in line


@pytest.mark.parametrize("name", ["x.jfif", "IMG0001", "x.dat"])
def test_jpeg_is_read_under_any_name(save, name):
    np.testing.assert_array_equal(
        read_pixels(save(name, np.full((8, 8), 99, np.uint8), format="JPEG")), np.full((1, 8, 8, 1), 99)
    )


def test_other_files_have_no_reader(tmp_path):
    for name, content in {"notes.txt": b"text", "empty": b"", "x.raw": b"\x08\x00" * 400}.items():
        (tmp_path / name).write_bytes(content)
        assert find_reader(str(tmp_path / name)) is None


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orientation_is_applied(tmp_path, noise, orientation):
    image, exif = Image.fromarray(noise(9, 7)), Image.Exif()
    exif[0x0112] = orientation
    image.save(tmp_path / "x.png", exif=exif)
    tifffile.imwrite(tmp_path / "x.tif", np.asarray(image), extratags=[(0x0112, "H", 1, orientation)])
    with Image.open(tmp_path / "x.png") as png:
        np.testing.assert_array_equal(read_pixels(tmp_path / "x.tif")[0, ..., 0], ImageOps.exif_transpose(png))


@pytest.mark.parametrize(
    ("mode", "options"), [("CMYK", {}), ("YCbCr", {}), ("YCbCr", {"compression": "jpeg"}), ("LAB", {})]
)
def test_tiff_colour_spaces_become_rgb(save, mode, options):
    path = save("x.tif", Image.new("RGB", (16, 16), (200, 30, 30)).convert(mode), **options)
    np.testing.assert_allclose(read_pixels(path)[0, 0, 0], (200, 30, 30), atol=4)


@pytest.mark.parametrize("channel_count", [2, 4, 5])
def test_a_saved_array_keeps_its_channels(save, rng, channel_count):
    array = rng.integers(0, 4000, (20, 24, channel_count), dtype=np.uint16)
    np.testing.assert_array_equal(read_pixels(save("x.tif", array)), array[None])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"imagej": True, "resolution": (2, 4), "metadata": {"axes": "ZYX", "spacing": 4, "unit": "mm"}},
            (4, 0.25, 0.5),
        ),
        ({"imagej": True, "resolution": (2, 2), "metadata": {"axes": "ZYX", "unit": "um"}}, (1e-3, 5e-4, 5e-4)),
        ({"ome": True, "metadata": {"axes": "ZYX", "PhysicalSizeX": 2, "PhysicalSizeY": 3}}, (np.nan, 3e-3, 2e-3)),
        ({"resolution": (20, 20), "resolutionunit": "CENTIMETER"}, (np.nan, 0.5, 0.5)),
        ({"resolution": (300, 300), "resolutionunit": "INCH"}, (np.nan,) * 3),
        ({}, (np.nan,) * 3),
    ],
)
def test_tiff_spacing(save, noise, options, expected):
    np.testing.assert_allclose(read_image([str(save("x.tif", noise(5, 16, 16), **options))]).spacing, expected)


def test_radiograph_spacing_falls_back_to_the_detector(tmp_path, noise):
    for tags, expected in (({}, 0.14), ({"PixelSpacing": [0.12, 0.12]}, 0.12)):
        path = write_dicom(tmp_path / "x.dcm", noise(), bits=8, ImagerPixelSpacing=[0.14, 0.14], **tags)
        assert read_image([str(path)]).spacing[1:] == (expected, expected)


def test_monochrome1_is_inverted_after_the_modality_lut(tmp_path, rng):
    stored, table = rng.integers(0, 4096, (8, 8), dtype=np.uint16), (np.sqrt(np.arange(4096)) * 1000).astype("<u2")
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", [4096, 0, 16])
    item.add_new("LUTData", "OW", table.tobytes())
    path = write_dicom(tmp_path / "x.dcm", stored, "MONOCHROME1", 12, ModalityLUTSequence=[item])
    np.testing.assert_array_equal(read_pixels(path)[0, ..., 0], 65535 - table[stored])


@pytest.mark.parametrize("name", ["x.dcm", "IM0001"])
def test_dicom_without_a_preamble_is_read(tmp_path, rng, name):
    stored = rng.integers(0, 4096, (8, 8), dtype=np.uint16)
    dataset = pydicom.dcmread(write_dicom(tmp_path / name, stored))
    dataset.preamble = None
    del dataset.file_meta
    dataset.save_as(tmp_path / name, implicit_vr=True, little_endian=True)
    np.testing.assert_array_equal(read_pixels(tmp_path / name)[0, ..., 0], stored)


def test_dicom_padding_takes_the_lowest_measured_value(tmp_path, rng):
    stored = rng.integers(5, 1000, (8, 8)).astype(np.int16)
    stored[0] = -32768
    dataset = pydicom.dcmread(write_dicom(tmp_path / "x.dcm", stored, Modality="MR"))
    dataset.add_new("PixelPaddingValue", "SS", -32768)
    dataset.save_as(tmp_path / "x.dcm")
    sample = Preprocessing().standardize(read_image([str(tmp_path / "x.dcm")]))
    np.testing.assert_array_equal(sample.pixels[0, ..., 0], np.maximum(stored, stored[1:].min()))


@pytest.mark.parametrize("options", [{}, {"bigtiff": True, "byteorder": ">"}])
def test_an_ome_tiff_that_lost_its_description_is_rejected(tmp_path, noise, options):
    path = tmp_path / "stack.ome.tif"
    tifffile.imwrite(path, noise(5, 32, 40), metadata={"axes": "CYX"}, **options)
    assert read_pixels(path).shape == (1, 32, 40, 5)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="truncated"):
        read_pixels(path)
