"""Lists every file under a directory, and parses what the paths of the image files say."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from medsearch_jax.data.formats.provenance import is_prediction
from medsearch_jax.data.formats.readers import find_reader, is_dicom, split_suffix
from medsearch_jax.data.formats.series import DicomSeries, group_dicom_series
from medsearch_jax.data.sources.names import (
    IMAGE_WORDS,
    MASK_WORDS,
    SPLIT_WORDS,
    get_natural_key,
    parse_split,
    split_words,
)
from medsearch_jax.errors import UserError

_MASK_DIRECTORY = re.compile(rf"(?<![a-z])({MASK_WORDS})(?![a-z])")
_IMAGE_DIRECTORY = re.compile(rf"(?<![a-z])({IMAGE_WORDS})(?![a-z])")
_EMBEDDED_SPLIT = re.compile(rf"(?<![a-z])({SPLIT_WORDS})(?: ?(?:data)? ?(?:set)?)(?![a-z])")
_MASK_SUFFIX = re.compile(rf"(?:^|[ _.-])(?:{MASK_WORDS})(?:[ _-]?\d+)?$")
_MASK_PREFIX = re.compile(rf"^(?:{MASK_WORDS})(?=[ _.-]|\d)")
_IMAGE_AFFIX = re.compile(rf"^(?:{IMAGE_WORDS})(?=[ _.-]|\d|$)|[ _.-](?:{IMAGE_WORDS}|{SPLIT_WORDS})$")
_SYSTEM_PREFIXES = (".", "__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini", "DICOMDIR")
_WORKDIR_LOCK = ".medsearch.lock"
_DETACHED_DATA_SUFFIXES = (".raw", ".zraw", ".raw.gz")
_UNREADABLE_IMAGE_SUFFIXES = (
    *(".svs", ".ndpi", ".mrxs", ".scn", ".vsi", ".czi", ".lif", ".nd2", ".lsm", ".heic", ".heif", ".avif"),
    *(".jp2", ".jxl", ".ppm", ".pgm", ".pbm", ".psd", ".hdr", ".mnc", ".mgz", ".mgh"),
)
_CONTAINER_SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".mat", ".mp4", ".avi", ".mov")


@dataclass(frozen=True, slots=True)
class PathInfo:
    """What a directory's path says.

    Attributes:
        split: the split that one of its components names, or "".
        role: "image" or "mask" if one of its components says so, or "".
        outer: the components above that one that name no split, such as classes or patients.
        inner: those below it.
        qualifiers: the other words of the components that name a role, as "benign" of benign_images.
        levels: every component that says more than a split or a role.
    """

    split: str = ""
    role: str = ""
    outer: tuple[str, ...] = ()
    inner: tuple[str, ...] = ()
    qualifiers: tuple[str, ...] = ()
    levels: tuple[str, ...] = ()

    @property
    def directories(self) -> tuple[str, ...]:
        """The components that name neither a split nor a role."""
        return self.outer + self.inner

    def enter(self, name: str, embedded_splits: bool) -> PathInfo:
        """Returns the info of the subdirectory `name`. With `embedded_splits`, "stage1_test" names a split too."""
        words = split_words(name)
        role = "mask" if _MASK_DIRECTORY.search(words) else "image" if _IMAGE_DIRECTORY.search(words) else ""
        rest = _IMAGE_DIRECTORY.sub("", _MASK_DIRECTORY.sub("", words)).strip()
        split = "" if self.split else parse_split(("val" if rest == "va" else rest) if role else name)
        if split:
            rest = ""
        elif embedded_splits and not self.split and (match := _EMBEDDED_SPLIT.search(rest)):
            split = parse_split(match[1])
            name = rest = " ".join(re.sub(r"^\w ", "", _EMBEDDED_SPLIT.sub("", rest)).split())
        elif role == "image" and re.search(r"\d{2}|\d$", rest) and not re.fullmatch(r"\d+x\d+", rest):
            role = ""  # scan_01 is a case, not the directory of images.
        info = replace(self, split=self.split or split, levels=(*self.levels, name) if rest else self.levels)
        if role:
            qualifiers = (*self.qualifiers, rest) if rest else self.qualifiers
            return replace(info, role="mask" if self.role == "mask" else role, qualifiers=qualifiers)
        if split and not rest:
            return info
        return replace(info, inner=(*self.inner, name)) if self.role else replace(info, outer=(*self.outer, name))


@dataclass(frozen=True, slots=True)
class ImageFile:
    """An image or a mask: one file, a DICOM series, or one of those for each channel.

    Attributes:
        name: its path relative to the root, with forward slashes.
        stem: its name without directories, suffix or channel.
        aliases: its stem without the literal text of the glob that selected it.
    """

    name: str
    paths: tuple[str, ...]
    info: PathInfo
    stem: str
    aliases: tuple[str, ...] = ()

    @property
    def has_mask_name(self) -> bool:
        """Whether its directory or its name says that it is a mask."""
        stem = self.stem.casefold()
        return self.info.role == "mask" or bool(_MASK_SUFFIX.search(stem) or _MASK_PREFIX.search(stem))

    def get_keys(self, is_mask: bool) -> list[str]:
        """Returns its stem with and without the words for mask or image. An image and its mask share a key."""
        stem = self.stem.casefold()
        patterns = (_MASK_SUFFIX, _MASK_PREFIX) if is_mask else (_IMAGE_AFFIX,)
        keys = (*(pattern.sub("", stem) for pattern in patterns), *map(str.casefold, self.aliases))
        return list(dict.fromkeys([stem, *(key.strip(" _.-") for key in keys)]))


@dataclass(eq=False)
class Inventory:
    """The image files under `root` in natural order, and the number of all other files by reason."""

    root: Path
    files: list[ImageFile] = field(default_factory=list)
    ignored: Counter[str] = field(default_factory=Counter)


def scan_directory(root: Path) -> Inventory:
    """Lists `root` recursively.

    An image in a format without a reader is listed like any other, so that decoding reports it by name.
    """
    inventory = Inventory(root)
    try:
        listings = list(_walk(str(root), (), (), inventory.ignored))
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}. Repair or remove it.") from error
    directory_names = {name for components, _ in listings for name in components}
    embedded_splits = any(re.search(r"(?<![a-z])train", split_words(name)) for name in directory_names)
    infos: dict[tuple[str, ...], PathInfo] = {(): PathInfo()}
    for components, names in listings:
        for depth in range(1, len(components) + 1):
            if components[:depth] not in infos:
                parent = infos[components[: depth - 1]]
                infos[components[:depth]] = parent.enter(components[depth - 1], embedded_splits)
        prefix = "".join(f"{component}/" for component in components)
        for name in names:
            path = os.path.join(root, prefix + name)
            stem, suffix = split_suffix(name)
            stem = stem if suffix or not _is_unreadable(name) else os.path.splitext(name)[0]
            inventory.files.append(ImageFile(prefix + name, (path,), infos[components], stem))
    return inventory


def _walk(
    directory: str, components: tuple[str, ...], ancestors: tuple[str, ...], ignored: Counter[str]
) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Yields each directory's components and the names of its images, and counts the other files in `ignored`."""
    real_path = os.path.realpath(directory)
    if real_path in ancestors:  # A symbolic link back up the tree.
        return
    with os.scandir(directory) as iterator:
        items = sorted(iterator, key=lambda item: (get_natural_key(item.name), item.name))
    if components and any(item.name in (_WORKDIR_LOCK, "decoded.json") for item in items):
        ignored["workdir or cache directory"] += 1
        return
    names, other_names = [], []
    for item in items:
        suffix = split_suffix(item.name)[1]
        if item.name.startswith(_SYSTEM_PREFIXES):
            ignored["hidden or system file"] += 1
        elif item.is_dir():
            yield from _walk(item.path, (*components, item.name), (*ancestors, real_path), ignored)
        elif suffix and item.is_file() and is_prediction(item.path):
            ignored["medsearch prediction"] += 1
        elif suffix or _is_unreadable(item.name) or (item.is_file() and find_reader(item.path)):
            names.append(item.name)
        else:
            other_names.append(item.name)
    stems = {split_suffix(name)[0] for name in names} if other_names else set()
    for name in other_names:
        stem, suffix = os.path.splitext(name)
        if name.lower().endswith(_DETACHED_DATA_SUFFIXES) and stem.removesuffix(".raw") in stems:
            continue  # It is read through its header.
        if components and stems and suffix.lower() in _CONTAINER_SUFFIXES and stem not in stems:
            names.append(name)  # Among images, and no sidecar of one, it is a sample too.
        else:
            ignored[f"not an image ({suffix.lower() if suffix[1:2].isalpha() else 'no suffix'})"] += 1
    yield components, names


def _is_unreadable(name: str) -> bool:
    return name.lower().endswith(_UNREADABLE_IMAGE_SUFFIXES)


def assemble_series(root: Path, images: list[ImageFile], masks: list[ImageFile]) -> list[ImageFile]:
    """Replaces the slices of each DICOM series by one image, unless they have masks of their own.

    A series that is the only image in its directory takes that directory's name.
    """
    slice_masks = (mask for mask in masks if not re.search(r"\.(nii|nrrd|nhdr|mha|mhd)", mask.name.lower()))
    mask_keys = {key for mask in slice_masks for key in mask.get_keys(is_mask=True)}
    by_directory = defaultdict(list)
    for image in images:
        by_directory[image.name.rpartition("/")[0]].append(image)
    replacements: dict[str, ImageFile | None] = {}
    for directory, files in by_directory.items():
        slices = {file.paths[0]: file for file in files if len(files) > 1 and is_dicom(file.paths[0])}
        if not slices or any(mask_keys.intersection(file.get_keys(is_mask=False)) for file in slices.values()):
            continue
        for paths in group_dicom_series(list(slices)):
            if len(paths) > 1:
                series = replace(slices[paths[0]], paths=(DicomSeries(paths),))
                if len(paths) == len(files):
                    name = directory or os.path.basename(os.path.abspath(root))
                    series = replace(series, name=name, stem=name.rpartition("/")[2])
                replacements |= dict.fromkeys(paths) | {paths[0]: series}
    return [file for image in images if (file := replacements.get(image.paths[0], image))]
