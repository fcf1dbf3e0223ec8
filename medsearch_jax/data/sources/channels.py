"""Joins the files that hold one image's channels: nnU-Net's numbers, MRI sequences, or `--image_pattern`."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from medsearch_jax.data.formats.readers import split_suffix
from medsearch_jax.data.sources.discovery import ImageFile
from medsearch_jax.data.sources.names import SEQUENCE_WORDS, compile_glob, get_natural_key

_NUMBER = re.compile(r"(.*)_(\d{4})")
_SEQUENCE = re.compile(rf"(?:(.*)[ _.-])?({SEQUENCE_WORDS})", re.IGNORECASE)
_SEQUENCE_TOKEN = re.compile(rf"(?<![a-z0-9])({SEQUENCE_WORDS})(?![a-z0-9])", re.IGNORECASE)
_NNUNET_DIRECTORY = re.compile(r"images(Tr|Ts|Val)")

type _Cases = dict[tuple[str, str], dict[str, ImageFile]]  # By directory and stem, then by channel.


def join_channels(
    images: list[ImageFile], masks: list[ImageFile], globs: Sequence[str], channel_count: int | None
) -> tuple[list[ImageFile], list[tuple[str, str]]]:
    """Merges the files of each image. Channels are in the order of their file names, however they were matched.

    Args:
        images: one for each file or DICOM series.
        masks: a file that has a mask of its own is an image, not a channel.
        globs: `--image_pattern`. If there are several, each matches one channel.
        channel_count: what a model takes, or None for training.

    Returns:
        The images, and (name, reason) for each case that lacks a channel.
    """
    if len(globs) > 1:
        cases, channels = _group_by_glob(images, globs), set(globs)
    else:
        cases = _group_by_number(images, masks, channel_count) or _group_by_sequence(images, masks, channel_count)
        channels = {channel for files in cases.values() for channel in files}
    joined: dict[str, ImageFile | None] = {}
    problems = []
    for (directory, stem), by_channel in cases.items():
        files = sorted(by_channel.values(), key=lambda file: get_natural_key(split_suffix(file.name)[0]))
        joined |= dict.fromkeys(file.name for file in files)
        if missing := sorted(channels - by_channel.keys()):
            problems.append((os.path.join(directory, stem), f"it lacks the channels {', '.join(missing)}; add them"))
        else:
            joined[files[0].name] = _merge_files(files, stem or directory.rpartition("/")[2] or files[0].stem)
    return [file for image in images if (file := joined.get(image.name, image))], problems


def _merge_files(files: list[ImageFile], stem: str) -> ImageFile:
    info = files[0].info
    if any(file.info != info for file in files):  # A directory for each channel.
        shared = {name for name in info.levels if all(name in file.info.levels for file in files)}
        outer, inner, levels = (tuple(filter(shared.__contains__, x)) for x in (info.outer, info.inner, info.levels))
        info = replace(info, outer=outer, inner=inner, levels=levels)
    return ImageFile(files[0].name, tuple(file.paths[0] for file in files), info, stem)


def _group_by_glob(images: list[ImageFile], globs: Sequence[str]) -> _Cases:
    """Files are one image if the wildcards of their globs match the same text."""
    cases: _Cases = defaultdict(dict)
    patterns = {glob: compile_glob(glob) for glob in globs}
    for image in images:
        glob, match = next((glob, match) for glob in globs if (match := patterns[glob].fullmatch(image.name)))
        name_start = image.name.rfind("/") + 1
        groups = [(match.start(index) >= name_start, match[index]) for index in range(1, match.re.groups + 1)]
        directory = "/".join(text.strip("/") for in_name, text in groups if text and not in_name)
        stem = "".join(text for in_name, text in groups if in_name and split_suffix(f".{text}")[0].strip("."))
        cases[directory, split_suffix(stem)[0].strip(" _.-")][glob] = image
    return cases


def _group_by_number(images: list[ImageFile], masks: list[ImageFile], channel_count: int | None) -> _Cases:
    """CASE_0000, CASE_0001, ... are channels in nnU-Net's directories, and anywhere if a model takes as many."""
    cases: _Cases = defaultdict(dict)
    for image in images:
        if not (match := _NUMBER.fullmatch(image.stem)):
            return {}
        cases[image.name.rpartition("/")[0], match[1]][f"_{match[2]}"] = image
    if not any("_0000" in files for files in cases.values()):
        return {}
    if {mask.stem for mask in masks}.intersection(image.stem for image in images):  # The numbers count cases.
        return {}
    directories = {os.path.basename(os.path.dirname(os.path.abspath(image.paths[0]))) for image in images}
    counts = {len(files) for files in cases.values()}
    is_rgb_model = channel_count == 3 and not re.search(r"\.(nii|nrrd|mha)", images[0].name)
    fits_model = channel_count != 1 and counts == {channel_count} and not is_rgb_model
    has_case_masks = {stem for _, stem in cases} <= {mask.stem for mask in masks} and len(counts) == 1
    return cases if fits_model or has_case_masks or all(map(_NNUNET_DIRECTORY.fullmatch, directories)) else {}


def _group_by_sequence(images: list[ImageFile], masks: list[ImageFile], channel_count: int | None) -> _Cases:
    """CASE_t1, CASE_flair, ... are channels if most cases have the same ones."""
    cases: _Cases = defaultdict(dict)
    for image in images:
        match = _SEQUENCE.fullmatch(image.stem)
        if not match or match[2].lower() in (files := cases[image.name.rpartition("/")[0], match[1] or ""]):
            return {}
        files[match[2].lower()] = image
    if not cases or len({word.lower() for mask in masks for word in _SEQUENCE_TOKEN.findall(mask.stem)}) > 1:
        return {}
    typical_count = Counter(map(len, cases.values())).most_common(1)[0][0]
    return cases if typical_count > 1 and channel_count != 1 else {}
