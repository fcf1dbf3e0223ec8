"""A model refuses inputs of another kind, and accepts every input like its own data."""

import numpy as np
import pytest

from medsearch_jax.data import DataOptions, DataSchema, Sample, as_sample, from_arrays
from medsearch_jax.data.decoding import decode
from medsearch_jax.data.formats.readers import read_image
from medsearch_jax.data.sources.index import SampleIndex, SampleRef
from medsearch_jax.errors import UserError
from tests.data.volumes import write_volume

ENCODINGS = {
    "8-bit": lambda x: (x * 255).astype(np.uint8),
    "10-bit": lambda x: (x * 1023).astype(np.uint16),
    "12-bit": lambda x: (x * 4095).astype(np.uint16),
    "16-bit": lambda x: (x * 65535).astype(np.uint16),
    "unit": lambda x: x.astype(np.float32),
    "z-score": lambda x: ((x - x.mean()) / x.std()).astype(np.float32),
    "hounsfield": lambda x: (x * 2500 - 1000).astype(np.int16),
}


def make_image(rng):
    image = np.clip(rng.normal(0.4, 0.1, (24, 24)) * rng.uniform(0.85, 1.15), 0, 1)
    image[:2] = 0
    return image


def fit_schema(images, **options):
    return from_arrays(images, labels=np.arange(len(images)) % 2, options=DataOptions(**options)).schema


def is_accepted(schema, sample):
    try:
        schema.prepare(sample)
    except UserError as error:
        assert "--allow_mismatch" in str(error)
        assert schema.prepare(sample, allow_mismatch=True).shape[-1] == schema.channels
        return False
    return True


@pytest.mark.parametrize("training_name", ENCODINGS)
def test_only_the_training_scale_is_accepted(rng, training_name):
    schema = fit_schema([ENCODINGS[training_name](make_image(rng)) for _ in range(20)])
    for image in (make_image(rng) for _ in range(10)):
        accepted = [name for name, encode in ENCODINGS.items() if is_accepted(schema, as_sample(encode(image)))]
        assert accepted == [training_name]


def test_per_scan_normalization_accepts_any_scale(rng):
    schema = fit_schema([make_image(rng) for _ in range(6)], intensity="per_scan")
    assert all(is_accepted(schema, as_sample(encode(make_image(rng)))) for encode in ENCODINGS.values())


@pytest.mark.parametrize("seed", range(20))
def test_no_training_image_is_refused(seed):
    rng = np.random.default_rng(seed)
    encoders = rng.choice(list(ENCODINGS.values()), 2)
    images = [
        rng.choice(encoders)(make_image(rng) * rng.choice([0, 0.01, 0.5, 1]) + np.eye(24) / 1e3) for _ in range(8)
    ]
    schema = fit_schema(images, intensity="fixed")
    assert all(is_accepted(schema, as_sample(image)) for image in images)


def test_a_hot_pixel_is_no_other_scale(rng):
    images = [ENCODINGS["12-bit"](make_image(rng)) for _ in range(9)]
    images[-1][5, 5] = 65535
    assert is_accepted(fit_schema(images[:-1]), as_sample(images[-1]))


def test_grey_is_refused_only_if_all_training_images_had_colour(noise):
    colour_images = [noise(16, 16, 3) for _ in range(6)]
    assert not is_accepted(fit_schema(colour_images), as_sample(noise()))
    assert is_accepted(fit_schema([*colour_images, noise()]), as_sample(noise()))


def test_another_channel_count_is_always_refused(noise):
    with pytest.raises(UserError, match="2 channels and the model takes 1"):
        DataSchema("segmentation").prepare(as_sample(noise(8, 8, 2)), allow_mismatch=True)


def test_declared_ct_has_one_scale_and_needs_no_air(tmp_path, rng):
    entries = []
    for index in range(4):
        voxels = np.clip(rng.normal(30, 60, (16, 16, 3)), -200, 250).astype(np.int16)
        entries.append(SampleRef(str(index), (str(write_volume(tmp_path / f"{index}.nii", voxels, np.eye(4))),)))
    sample_index = SampleIndex(entries, np.eye(4, dtype=np.int8), channel_names=("CT",))
    schema = decode(sample_index, DataOptions(), None, "x", None).schema
    assert schema.intensity == "hounsfield"
    assert all(is_accepted(schema, entry.read()) for entry in entries)
    assert not is_accepted(schema, read_image([str(write_volume(tmp_path / "mr", voxels, np.eye(4)))]))


def test_a_missing_or_implausible_spacing_is_refused(rng, noise):
    samples = [Sample(noise(1, 24, 24, 1), spacing=(1, 1, 1)) for _ in range(4)]
    entries = [SampleRef("x", lambda x=x: x, lambda x=x: Sample(x.pixels // 128)) for x in samples]
    schema = decode(SampleIndex(entries), DataOptions(), None, "x", None).schema
    assert is_accepted(schema, Sample(noise(1, 26, 24, 1)))
    assert not is_accepted(schema, Sample(noise(1, 48, 48, 1)))
    assert is_accepted(schema, Sample(noise(1, 48, 48, 1), spacing=(1, 0.5, 0.5)))
    assert not is_accepted(schema, Sample(noise(1, 24, 24, 1), spacing=(1, 1e-3, 1e-3)))


def test_version_1_models_refuse_by_their_clipping_range(rng):
    records = {
        "8-bit": {"intensity": "8bit"},
        "hounsfield": {"intensity": "hounsfield"},
        "unit": {"intensity": "fixed", "high": [1.0]},
    }
    for training_name, record in records.items():
        schema = DataSchema.from_json({"task": "segmentation"} | record)
        accepted = [name for name in records if is_accepted(schema, as_sample(ENCODINGS[name](make_image(rng))))]
        assert accepted == [training_name]
