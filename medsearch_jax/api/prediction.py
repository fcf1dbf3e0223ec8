"""Runs a saved model on files."""

import collections
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from medsearch_jax.api.tables import format_csv
from medsearch_jax.data import DataOptions, Input, Sample, describe_ignored_files, find_inputs, write_mask
from medsearch_jax.errors import UserError
from medsearch_jax.model import Model
from medsearch_jax.store.output_directory import require_replaceable_outputs, write_outputs

MAX_LISTED_FAILURES = 20
TABLE_NAME = "predictions.csv"


class _Prediction(NamedTuple):
    """An input with its standardized sample, and the mask or the class probabilities of each slice."""

    item: Input
    sample: Sample
    output: np.ndarray


def predict_files(
    model: Model,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    allow_mismatch: bool = False,
    say: Callable[[str], None] = lambda _: None,
    **data_options: Any,
) -> list[Path]:
    """Writes a mask for each image, or predictions.csv, into the directory `out`, and returns the paths.

    Args:
      data: a file, a directory, a manifest, or anything else that --data takes.
      allow_mismatch: whether to predict inputs that are unlike the training data.
      say: is given a note on the files of `data` that are not predicted.
      data_options: fields of `DataOptions` that say how to find the images.

    Raises:
      UserError: at the end, naming each input that was unreadable, was refused, or has an edited prediction in
        `out`. Those don't stop the others.
    """
    inputs, output_directory = find_inputs(data, model.schema, DataOptions(**data_options)), Path(out)
    if inputs and inputs[0].ignored_files:
        say(describe_ignored_files(inputs[0].ignored_files))
    require_replaceable_outputs(output_directory, [] if model.task.segmentation else [TABLE_NAME])
    if os.path.realpath(output_directory / TABLE_NAME) == os.path.realpath(data) and not model.task.segmentation:
        raise UserError(f"{output_directory / TABLE_NAME} is the --data, so it is kept. Pass another --out.")
    failures: list[str] = []
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(partial(_prepare_input, model, allow_mismatch), inputs, buffersize=4)
        predictions = _predict_inputs(model, _collect_failures(results, failures))
        if model.task.segmentation:
            written = pool.map(partial(_write_prediction, model, output_directory), predictions, buffersize=4)
            paths = list(_collect_failures(written, failures))
        else:
            paths = [_write_table(model, output_directory, predictions)]
    if failures:
        lines = "\n  ".join(failures[:MAX_LISTED_FAILURES] + ["..."] * (len(failures) > MAX_LISTED_FAILURES))
        raise UserError(f"{len(failures)} of {len(inputs)} inputs got no prediction:\n  {lines}")
    return paths


def _prepare_input(model: Model, allow_mismatch: bool, item: Input) -> tuple[Input, Sample, np.ndarray] | UserError:
    try:
        sample = model.schema.standardize(item.entry.read())
        return item, sample, model.prepare(sample, allow_mismatch)
    except UserError as error:
        return UserError(f"{item.name}: {error}.")


def _collect_failures[T](results: Iterable[T | UserError], failures: list[str]) -> Iterator[T]:
    for result in results:
        if isinstance(result, UserError):
            failures.append(str(result))
        else:
            yield result


def _predict_inputs(model: Model, inputs: Iterable[tuple[Input, Sample, np.ndarray]]) -> Iterator[_Prediction]:
    pending: collections.deque[tuple[Input, Sample]] = collections.deque()

    def iterate_samples() -> Iterator[tuple[Sample, np.ndarray]]:
        for item, sample, pixels in inputs:
            # Many large inputs may wait for one batch of small resized ones, and only their shape is needed.
            placeholder = np.broadcast_to(np.uint8(0), sample.pixels.shape)
            pending.append((item, dataclasses.replace(sample, pixels=placeholder)))
            yield pending[-1][1], pixels

    for output in model.predict_samples(iterate_samples()):
        yield _Prediction(*pending.popleft(), output)


def _write_prediction(model: Model, output_directory: Path, prediction: _Prediction) -> Path | UserError:
    try:
        return write_mask(output_directory, *prediction, model.schema)
    except UserError as error:
        return error


def _write_table(model: Model, output_directory: Path, predictions: Iterable[_Prediction]) -> Path:
    classes = np.array(model.schema.classes, object)
    rows: list[Any] = [("image", *classes, "predicted")]
    for item, _, probabilities in predictions:
        for index, (values, decision) in enumerate(
            zip(probabilities, model.decode_probabilities(probabilities), strict=True)
        ):
            name = item.name if len(probabilities) == 1 else f"{item.name}#{index}"
            rows.append((name, *values, "|".join(classes[decision]) if model.task.multilabel else classes[decision]))
    if len(rows) > 1:
        write_outputs(output_directory, {TABLE_NAME: format_csv(rows).encode(errors="surrogateescape")})
    return output_directory / TABLE_NAME
