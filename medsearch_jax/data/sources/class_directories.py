"""Directories in which a subdirectory, or `--label_pattern`, gives each image's class."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from medsearch_jax.data.formats.readers import read_file
from medsearch_jax.data.sources.discovery import ImageFile
from medsearch_jax.data.sources.index import raise_validation_errors, sample_evenly
from medsearch_jax.data.sources.names import (
    classify_directories,
    count_shared_levels,
    join_examples,
    parse_split,
    split_words,
)
from medsearch_jax.data.sources.pairing import find_sidecars
from medsearch_jax.errors import UserError

_MANY_DIRECTORIES = 10
_MAX_MASK_VALUE_COUNT = 8

type _Levels = list[tuple[str, ...]]


class NoLabelsError(UserError):
    """A directory's layout gives neither masks nor classes. A manifest in it still may."""


def get_levels(files: Sequence[ImageFile], with_roles: bool) -> _Levels:
    """Returns each file's directories, without splits and those that all files share."""
    paths = [file.info.levels if with_roles else file.info.directories for file in files]
    shared_count = count_shared_levels(set(paths))
    return [path[shared_count:] for path in paths]


def find_case_directories(files: Sequence[ImageFile], levels: _Levels, first_depth: int) -> list[str]:
    """Returns each file's patient or case directory at `first_depth` or below, or [] if there are none.

    A name under two classes is one patient, as wrongly joining two costs less than a leak. A running number
    that restarts in each class or split is not.
    """
    for depth in range(first_depth, max(map(len, levels))):
        names = _get_names(levels, depth)
        kind = classify_directories(names)
        is_numbered = all(re.search(r"\d", name) for name in names)
        if len(names) > 1 and (
            kind == "case" or (kind == "class" and (is_numbered or len(names) >= _MANY_DIRECTORIES))
        ):
            cases = ["".join(path[depth : depth + 1]) for path in levels]
            parents = [(file.info.split, *path[:depth]) for file, path in zip(files, levels, strict=True)]
            if is_running_number(cases, parents):
                return [case and "/".join((*parent, case)) for case, parent in zip(cases, parents, strict=True)]
            return cases
    return []


def is_running_number(values: Sequence[str], scopes: Sequence[object]) -> bool:
    """Whether `values` are integers that start again from 0 or 1 in each of several `scopes`."""
    numbers = defaultdict(set)
    for value, scope in zip(values, scopes, strict=True):
        if value and not value.isdecimal():
            return False
        numbers[scope].add(int(value or 0))
    return len(numbers) > 1 and all(min(group) <= 1 for group in numbers.values())


def find_classes(
    root: Path, files: Sequence[ImageFile], layout: str, known_classes: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Finds the level of directories that names the classes.

    Args:
        root: for messages.
        files: the images.
        layout: `--layout`.
        known_classes: those of the model to score, if any. A single class directory is then enough.

    Returns:
        Each file's class, and each file's patient directory or [].
    """
    levels = get_levels(files, with_roles=True)
    if not any(levels) and (known_classes or layout == "classes"):  # One class, or classes named like roles.
        parents = (tuple(file.name.split("/")[-2:-1]) for file in files)
        levels = [() if any(map(parse_split, split_words("".join(x)).split())) else x for x in parents]
    known = {name.casefold() for name in known_classes}
    if not any(levels) or (len(set(levels)) < 2 and not {name.casefold() for name in levels[0]} & known):
        raise NoLabelsError(_describe_missing_labels(root, files))
    depth = {"classes": 0, "patients": 1}.get(layout)
    if depth is None:
        depths = range(max(map(len, levels)))
        matching = (x for x in depths if {name.casefold() for name in _get_names(levels, x)} <= known)
        if (depth := next(matching, None)) is None:
            depth = _infer_class_depth(root, levels)
            _reject_mask_classes(root, files, levels, depth)
    loose = [file.name for file, path in zip(files, levels, strict=True) if len(path) <= depth]
    raise_validation_errors(str(root), [f"{name}: it is in no class directory; move it into one" for name in loose])
    classes = [path[depth] for path in levels]
    if layout == "patients":
        return classes, [path[0] for path in levels]
    below_class = [(*path[:depth], "", *path[depth + 1 :]) for path in levels]
    has_cases_above = any(classify_directories(_get_names(levels, x)) == "case" for x in range(depth))
    if has_cases_above:
        return classes, find_case_directories(files, below_class, 0)
    return classes, find_case_directories(files, levels, depth + 1)


def _get_names(levels: _Levels, depth: int) -> set[str]:
    return {path[depth] for path in levels if len(path) > depth}


def _infer_class_depth(root: Path, levels: _Levels) -> int:
    """Returns the first level that is not one of views, shards or cases, unless a lower one competes with it."""
    paths = list(set(levels))
    names = [_get_names(paths, depth) for depth in range(max(map(len, paths)))]
    kinds = [classify_directories(level) for level in names]
    depths = [depth for depth, kind in enumerate(kinds) if kind == "class" and len(names[depth]) > 1]
    if not depths:
        meaning = {"view": "views or sequences", "shard": "parts of a download", "case": "patients or cases"}
        raise NoLabelsError(
            f"{root} has no masks, and its subdirectories ({join_examples(names[0])}) look like "
            f"{meaning.get(kinds[0], 'one class')}. Pass --layout=classes if they are the classes. Otherwise pass a "
            "manifest, --label_pattern=REGEX or --mask_pattern=GLOB."
        )
    depth = depths[0]
    for lower in range(depth + 1, len(names)):
        if suffixes := _find_crossed_suffixes(paths, depth, lower):
            raise UserError(
                f"{root} has two candidates for the classes: {join_examples(names[depth])}, and the endings "
                f"{join_examples(suffixes)} of the directories below them. Pass --layout=classes for the first, or "
                f"--label_pattern='({'|'.join(sorted(suffixes))})/'."
            )
        pairs = {(path[depth], path[lower]) for path in paths if len(path) > lower}
        is_crossed = lower in depths and len(pairs) >= 1.5 * len(names[lower])
        is_crossed &= not all(name.isdecimal() for name in names[lower]) or len(names[lower]) < len(names[depth])
        is_crossed &= not all(re.search(r"\D\d", name) for name in names[lower])
        if is_crossed or any(name in names[depth] and name != parent for parent, name in pairs):
            raise UserError(
                f"{root} has two candidates for the classes: {join_examples(names[depth])}, and below them "
                f"{join_examples(names[lower])}. Pass --layout=classes for the first, --layout=patients for "
                "PATIENT/CLASS, or --label_pattern=REGEX, such as '([^/]+)/[^/]+$' for each file's own directory."
            )
    return depth


def _find_crossed_suffixes(paths: _Levels, depth: int, lower: int) -> set[str]:
    """Returns the words that follow a number in every name at `lower` (study1_positive), if two are in every class."""
    suffixes_by_class = defaultdict(set)
    for path in paths:
        if not (match := re.search(r"\d[_ -]([a-zA-Z]{3,})$", "".join(path[lower : lower + 1]))):
            return set()
        suffixes_by_class[path[depth]].add(match[1])
    shared = set.intersection(*suffixes_by_class.values())
    return shared if len(shared) > 1 and classify_directories(shared) == "class" else set()


def _reject_mask_classes(root: Path, files: Sequence[ImageFile], levels: _Levels, depth: int) -> None:
    """Raises if one supposed class holds only masks, named like the images of another."""
    by_class = defaultdict(list)
    for file, path in zip(files, levels, strict=True):
        by_class["".join(path[depth : depth + 1])].append(file)
    if len(by_class) > _MANY_DIRECTORIES or len({len(members) for members in by_class.values()}) == len(by_class):
        return
    mask_classes = [name for name, members in by_class.items() if all(map(_is_mask_like, sample_evenly(members, 3)))]
    if 0 < len(mask_classes) < len(by_class):
        raise UserError(
            f"{root}: the files in {join_examples(mask_classes)} look like masks. Pass "
            f"--mask_pattern='{mask_classes[0]}/**' to learn them as masks, or --layout=classes to learn the "
            "subdirectories as classes."
        )


def _is_mask_like(file: ImageFile) -> bool:
    try:
        pixels = read_file(file.paths[0]).pixels
    except UserError:
        return False  # Decoding reports it.
    return len(np.unique(pixels)) <= _MAX_MASK_VALUE_COUNT


def _describe_missing_labels(root: Path, files: Sequence[ImageFile]) -> str:
    sidecars = find_sidecars(list(files), list(files))
    if len(sidecars) >= len(files) / 3:
        flags = " or ".join(f"--mask_pattern='{glob}'" for glob in sorted(set(sidecars.values()))[:4])
        return f"{root} has files that are named after its images, and may be their masks. Pass {flags}."
    return (
        f"{root} has images but neither masks nor class directories. Put each class in a subdirectory, put masks "
        "in masks/ beside images/, or pass a manifest, --mask_pattern=GLOB or --label_pattern=REGEX."
    )
