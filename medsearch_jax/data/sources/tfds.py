"""Image-and-label data sets of TensorFlow Datasets, read as `array_record` files without TensorFlow."""

import contextlib
import io
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from medsearch_jax.data.formats.failures import explain_failure
from medsearch_jax.data.formats.raster import read_picture
from medsearch_jax.data.formats.sample import Sample
from medsearch_jax.data.options import DataOptions
from medsearch_jax.data.sources import chexpert
from medsearch_jax.data.sources.arrays import attach_labels, wrap_array
from medsearch_jax.data.sources.index import SampleIndex, SampleRef
from medsearch_jax.data.sources.labels import check_class_count, encode_labels, order_classes
from medsearch_jax.data.sources.names import parse_split
from medsearch_jax.errors import UserError

_CHEXPERT_CODES = {"uncertain": -1, "positive": 1, "negative": 0, "unmentioned": 0}


class _Records:
    """One split's examples, as protocol buffers whose images are still encoded."""

    def __init__(self, builder: Any, split: str) -> None:
        from tensorflow_datasets.core.decode import DeserializeMethod

        self._raw = builder.as_data_source(split, deserialize_method=DeserializeMethod.RAW_BYTES)
        self._features = builder.info.features
        self._lock = threading.Lock()

    def read_fields(self, row: int) -> Any:
        """Returns an example's features by name."""
        from tensorflow_datasets.proto import tf_example_pb2

        return tf_example_pb2.Example.FromString(self._read_bytes(row)).features.feature

    def _read_bytes(self, row: int) -> bytes:
        with self._lock:
            return bytes(self._raw[row])

    def read_sample(self, row: int, key: str) -> Sample:
        """Decodes an image. TFDS's own decoder needs OpenCV for 16 bits, and takes a palette for grey."""
        with explain_failure():
            feature = self._features[key]
            if type(feature).__name__ == "Tensor" or feature.np_dtype == np.float32:
                return wrap_array(self._features.deserialize_example_np(self._read_bytes(row))[key])
            return read_picture(io.BytesIO(self.read_fields(row)[key].bytes_list.value[0]))


def list_tfds(source: str, options: DataOptions) -> SampleIndex:
    """Lists "tfds:NAME", after letting TFDS download and prepare it if it has not yet."""
    with contextlib.redirect_stdout(sys.stderr):  # TFDS prints its progress where our results go.
        builder = _prepare_builder(source)
    features = builder.info.features
    image, label = _find_feature_keys(builder.info, source)
    names = [str(name) for name in getattr(features[label], "names", ())]
    is_chexpert = set(names) == set(_CHEXPERT_CODES) and "name" in features
    is_mask = len(features[label].shape) >= 2
    splits = {name: parse_split(name) for name in builder.info.splits}
    if is_chexpert or len(splits) == 1:
        splits = {"train" if "train" in splits else next(iter(splits)): ""}
    elif "train" not in splits.values():
        raise UserError(f"{source} has no train split, only {', '.join(splits)}. Export it to a manifest.")
    used = sorted(name for name, split in splits.items() if split or len(splits) == 1)
    entries, values = [], []
    for name in used:
        records = _Records(builder, name)
        for row in range(builder.info.splits[name].num_examples):
            fields = records.read_fields(row)
            value = list(fields[label].int64_list.value) or list(fields[label].float_list.value)
            if features[label].shape == () and value == [-1]:  # TFDS's mark of a withheld label.
                continue
            masks: Callable[[], Sample] | tuple[()] = partial(records.read_sample, row, label) if is_mask else ()
            patient = chexpert.parse_patient(fields["name"].bytes_list.value[0].decode()) if is_chexpert else ""
            entries.append(
                SampleRef(f"{name}/{row}", partial(records.read_sample, row, image), masks, patient, splits[name])
            )
            values.append([] if is_mask else value)
    if is_mask:
        index = SampleIndex(entries)
    elif is_chexpert:
        findings = np.array([_CHEXPERT_CODES[name] for name in names])[np.array(values)]
        options = replace(options, labels=options.labels or chexpert.COMPETITION_FINDINGS)
        index = attach_labels(entries, findings, chexpert.FINDINGS, source, options)
    elif names:
        index = _attach_classes(entries, values, names, features[label].shape != (), source)
    else:
        index = attach_labels(entries, np.array(values), (), source, options)
    ignored_count = sum(split.num_examples for split in builder.info.splits.values()) - len(entries)
    shards = tuple(str(path) for name in used for path in builder.info.splits[name].filepaths)
    index = replace(index, containers=shards, patient_source="the examples' names" if is_chexpert else None)
    return index.add_ignored_files({"example without a label or in another split": ignored_count})


def _attach_classes(
    entries: list[SampleRef], values: list[list[Any]], names: list[str], multilabel: bool, source: str
) -> SampleIndex:
    check_class_count(len(names), source)
    ordered = order_classes(names) if len(names) == 2 and order_classes(names) != sorted(names) else names
    labels, classes = encode_labels([[names[value] for value in row] for row in values], source, ordered)
    return SampleIndex(entries, labels, classes, multilabel)


def _prepare_builder(source: str) -> Any:
    import tensorflow_datasets as tfds

    name = source.removeprefix("tfds:")
    try:
        builder = tfds.builder(name)
        if not builder.is_prepared():
            builder.download_and_prepare(file_format="array_record")
    except tfds.core.registered.DatasetNotFoundError as error:
        raise UserError(f"{source}: TFDS has no such data set. Check the name, and TFDS_DATA_DIR.") from error
    except Exception as error:  # A builder is other people's code, and downloads.
        cause = " ".join(str(error).split())[:600]
        if isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "tensorflow":
            raise UserError(
                f"TFDS needs TensorFlow to prepare {name}. Install it: pip install 'medsearch_jax[tensorflow]'"
            ) from error
        raise UserError(f"TFDS could not prepare {name}: {cause}") from error
    if tfds.core.FileFormat.ARRAY_RECORD not in builder.info.available_file_formats():
        raise UserError(
            f"{source} was prepared in {builder.data_dir} in a format without random access. Point "
            "TFDS_DATA_DIR at another directory, and it is prepared again as array_record."
        )
    return builder


def _find_feature_keys(info: Any, source: str) -> tuple[str, str]:
    """Returns the names of the image and label features."""
    present = list(info.features.keys()) if hasattr(info.features, "keys") else []
    usual = [("image", name) for name in ("label", "labels", "mask")]
    for keys in (list(info.supervised_keys or ()), *usual):
        if len(keys) == 2 and all(key in present for key in keys):
            image, label = (info.features[key] for key in keys)
            plain = isinstance(image.shape, tuple) and isinstance(label.shape, tuple)
            if plain and len(image.shape) >= 2 and np.dtype(label.np_dtype).kind in "biuf":
                return keys[0], keys[1]
    raise UserError(f"{source} has no image with a label, only {', '.join(present)}. Pick another data set.")
