"""Separates a directory's masks from its images, and matches them by name."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from medsearch_jax.data.formats.readers import split_suffix
from medsearch_jax.data.options import DataOptions
from medsearch_jax.data.sources.channels import join_channels
from medsearch_jax.data.sources.discovery import ImageFile, Inventory, assemble_series
from medsearch_jax.data.sources.names import compile_glob, join_examples
from medsearch_jax.errors import UserError

_LAST_TOKEN = re.compile(r"[ _.-][^ _.-]+$")


@dataclass(frozen=True, eq=False)
class Pairing:
    """A directory's images and masks.

    Attributes:
        images: with series and channels assembled.
        masks: by image name. An image without a mask has no item.
        orphans: the masks of no image.
        shared_masks: each mask that matches several images, with those images.
        mask_classes: by mask name, the class that `--mask_pattern` gives it, or "".
        problems: (name, reason) of each image that lacks a channel.
        ignored: the number of files that are neither images nor masks, by reason.
    """

    images: list[ImageFile]
    masks: dict[str, list[ImageFile]]
    orphans: list[ImageFile]
    shared_masks: list[tuple[ImageFile, list[ImageFile]]]
    mask_classes: dict[str, str]
    problems: list[tuple[str, str]]
    ignored: Counter[str]


def pair_files(inventory: Inventory, options: DataOptions, channel_count: int | None = None) -> Pairing:
    """Assigns every file of `inventory` a role.

    Args:
        inventory: a scanned directory.
        options: `image_pattern` and `mask_pattern` are applied.
        channel_count: what a model takes, or None for training.
    """
    if not inventory.files:
        others = ", ".join(f"{count:,} {reason}" for reason, count in inventory.ignored.items()) or "nothing"
        raise UserError(
            f"{inventory.root} holds no PNG, JPEG, BMP, TIFF, DICOM, NIfTI, NRRD or MetaImage file, but: {others}. "
            "Check the path."
        )
    ignored = inventory.ignored.copy()
    masks, mask_classes = _select_masks(inventory, options)
    images = _select_images(inventory, [file for file in inventory.files if file.name not in mask_classes], options)
    if unselected_count := len(inventory.files) - len(masks) - len(images):
        ignored["not selected by --image_pattern or --mask_pattern"] += unselected_count
    images = assemble_series(inventory.root, images, masks)
    images, problems = join_channels(images, masks, options.image_pattern, channel_count)
    by_image, orphans, shared_masks = defaultdict(list), [], []
    for mask, owners in _match_masks(images, masks):
        for owner in owners:
            by_image[owner.name].append(mask)
        if not owners:
            orphans.append(mask)
        elif len(owners) > 1:
            shared_masks.append((mask, owners))
    if options.mask_pattern and not options.image_pattern:
        sidecars = find_sidecars(images, [image for image in images if image.name not in by_image], by_image)
        images = [image for image in images if image.name not in sidecars]
        if sidecars:
            ignored["not selected by --image_pattern or --mask_pattern"] += len(sidecars)
    return Pairing(images, dict(by_image), orphans, shared_masks, mask_classes, problems, ignored)


def find_sidecars(
    images: list[ImageFile], candidates: list[ImageFile], owner_names: dict[str, list[ImageFile]] | None = None
) -> dict[str, str]:
    """Finds the `candidates` that are named after another image, as x_2nd.png is after x.png.

    Returns:
        For each one's name, a glob for the files of its kind. Only `owner_names` count as the other image, if given.
    """
    stems = {(x.info.split, x.stem) for x in images if owner_names is None or x.name in owner_names}
    sidecars = {}
    for file in candidates:
        match = _LAST_TOKEN.search(file.stem)
        if match and not match[0][1:].isdigit() and (file.info.split, file.stem[: match.start()]) in stems:
            sidecars[file.name] = f"*{match[0]}{split_suffix(file.name)[1]}"
    return sidecars


def derive_glob(file: ImageFile, other: ImageFile) -> str:
    """Returns a glob for the files that relate to their samples as `file` does to `other`."""
    *directories, file_name = file.name.split("/")
    shared = {*other.name.split("/")[:-1], other.stem}
    for key in filter(None, other.get_keys(is_mask=False)):
        file_name, count = re.subn(re.escape(key), "*", file_name, count=1, flags=re.IGNORECASE)
        if count:
            break
    glob = "/".join([*("*" if name in shared else name for name in directories), file_name])
    return re.sub(r"^(\*/)+", "", glob)


def _select_masks(inventory: Inventory, options: DataOptions) -> tuple[list[ImageFile], dict[str, str]]:
    if not options.mask_pattern:
        masks = [file for file in inventory.files if file.has_mask_name]
        return masks, dict.fromkeys((mask.name for mask in masks), "")
    masks, classes = [], dict[str, str]()
    for class_name, glob in options.parse_mask_patterns():
        for file in _filter_files(inventory, inventory.files, "mask_pattern", glob):
            if file.name not in classes:
                masks.append(file)
            elif classes[file.name] != class_name:
                raise UserError(
                    f"--mask_pattern: {file.name} matches both {classes[file.name]} and {class_name}. "
                    "Make the globs distinct."
                )
            classes[file.name] = class_name
    return masks, classes


def _select_images(inventory: Inventory, files: list[ImageFile], options: DataOptions) -> list[ImageFile]:
    if options.image_pattern:
        globs = options.image_pattern
        selected = {x.name: x for glob in globs for x in _filter_files(inventory, files, "image_pattern", glob)}
        return [selected[file.name] for file in files if file.name in selected]
    return [file for file in files if not file.has_mask_name] if options.mask_pattern else files


def _filter_files(inventory: Inventory, files: list[ImageFile], option: str, glob: str) -> list[ImageFile]:
    """Returns the files that match `glob`, with aliases: their stems without its literal suffix, and prefix."""
    pattern = compile_glob(glob)
    literals = re.split(r"[*?]+", split_suffix(glob.rpartition("/")[2])[0].removesuffix(".*"))
    prefix, suffix = map(re.escape, (literals[0], literals[-1]) if len(literals) > 1 else ("", ""))
    affixes = re.compile(rf"({prefix}(.*)){suffix}", re.IGNORECASE)
    if matches := [file for file in files if pattern.fullmatch(file.name)]:
        return [replace(x, aliases=match.groups()) if (match := affixes.fullmatch(x.stem)) else x for x in matches]
    examples = join_examples(file.name for file in inventory.files[:100])
    raise UserError(f"--{option}={glob} matches no file in {inventory.root}, which holds {examples}.")


def _match_masks(images: list[ImageFile], masks: list[ImageFile]) -> Iterator[tuple[ImageFile, list[ImageFile]]]:
    """Yields each mask with the images that it matches, by the most specific rule that matches any."""
    if not masks:
        return
    by_key: dict[tuple[object, ...], list[ImageFile]] = defaultdict(list)
    by_directory = defaultdict(list)
    for image in images:
        split, directories = image.info.split, image.info.directories
        by_directory[split, directories].append(image)
        for rank, key in enumerate(image.get_keys(is_mask=False)):
            by_key[split, directories, key, min(rank, 1)].append(image)
            by_key[split, key].append(image)
            if directories:  # xrays/x.png beside masks/x.png, or the series x/ beside x_mask.nii
                by_key[split, directories[:-1], key, 2].append(image)
    by_ancestor: dict[tuple[str, tuple[str, ...]], list[ImageFile]] = defaultdict(list)
    for (split, directories), files in by_directory.items():
        for depth in range(1, len(directories) + 1):
            by_ancestor[split, directories[:depth]] += files

    def iterate_candidates(mask: ImageFile) -> Iterator[list[ImageFile] | None]:
        split, directories = mask.info.split, mask.info.directories
        keys = mask.get_keys(is_mask=True)
        keys += [_LAST_TOKEN.sub("", keys[0])] if mask.info.role == "mask" else []
        yield from (by_key.get((split, directories, key, rank)) for key in keys for rank in (0, 1, 2))
        if mask.info.inner:  # masks/x/1.png, or masks/left/x.png
            yield from (by_key.get((split, directories[:-1], key, 0)) for key in (directories[-1].casefold(), *keys))
        for case in (directories, directories[:-1]):  # x/images/x.png with x/masks/*, or x/ct/ with x/seg.nii
            if len(case_images := by_ancestor.get((split, case), ())) == 1:
                yield list(case_images)
        if (split, directories) not in by_directory:  # Parallel trees whose directories have different names.
            yield from (by_key.get((split, key)) for key in keys)

    for mask in masks:
        owners = next(filter(None, iterate_candidates(mask)), [])
        if len(owners) > 1:  # benign_images/1.png with benign_masks/1.png
            owners = [owner for owner in owners if owner.info.qualifiers == mask.info.qualifiers] or owners
        yield mask, owners
