"""Lists a directory by its layout: images with masks, or images in classes."""

from collections import Counter
from pathlib import Path

from medsearch_jax.data.options import DataOptions
from medsearch_jax.data.preprocessing.data_schema import DataSchema
from medsearch_jax.data.sources.annotations import find_merge_conflict
from medsearch_jax.data.sources.class_directories import find_case_directories, find_classes, get_levels
from medsearch_jax.data.sources.discovery import ImageFile, Inventory
from medsearch_jax.data.sources.index import SampleIndex, SampleRef, raise_validation_errors, skip_or_raise
from medsearch_jax.data.sources.labels import encode_labels, extract_labels
from medsearch_jax.data.sources.names import classify_directories, join_examples
from medsearch_jax.data.sources.nnunet import apply_dataset_json
from medsearch_jax.data.sources.pairing import Pairing, derive_glob, pair_files
from medsearch_jax.errors import UserError


def list_directory(inventory: Inventory, options: DataOptions, reference_schema: DataSchema | None) -> SampleIndex:
    """Reads the one layout that explains all the image files, for training or for scoring the model `reference_schema`.

    Raises:
        NoLabelsError: the layout gives neither masks nor classes.
        UserError: it has several readings, or some files fit none.
    """
    root = inventory.root
    if options.mask_pattern and (options.label_pattern or options.layout == "classes"):
        raise UserError("--mask_pattern selects masks to learn, so omit --label_pattern and --layout=classes.")
    if options.label_pattern and options.layout == "masks":
        raise UserError("--label_pattern selects classes to learn, so omit --layout=masks.")
    pairing = pair_files(inventory, options, reference_schema.channels if reference_schema else None)
    expects_masks = options.layout == "masks" or bool(options.mask_pattern)
    expects_classes = options.layout == "classes" or bool(options.label_pattern)
    expects_classes |= bool(reference_schema and reference_schema.task == "classification" and not expects_masks)
    has_only_mask_names = not pairing.images and not any(mask.info.role == "mask" for mask in pairing.orphans)
    if expects_classes or (not expects_masks and (has_only_mask_names or not pairing.mask_classes)):
        return _list_classes(root, pairing, options, reference_schema)
    if not pairing.masks:
        examples = ", and ".join(files[0].name for files in (pairing.images, pairing.orphans) if files)
        raise UserError(
            f"{root}: no image has a mask of its name (there are {examples}). Name them as images/x.png and "
            "masks/x.png, or x.png and x_mask.png; select them with --image_pattern=GLOB and --mask_pattern=GLOB; "
            "or list them in a manifest. For class directories, pass --layout=classes."
        )
    return _list_masks(root, pairing, options, is_scoring=reference_schema is not None)


def get_unmasked_files(pairing: Pairing, keep_orphans: bool) -> tuple[list[ImageFile], Counter[str]]:
    """Returns the images for a task that needs no masks, and the number of ignored files by reason.

    With `keep_orphans`, a file that is named like a mask but belongs to no image counts as an image.
    """
    orphans = pairing.orphans if keep_orphans else []
    return pairing.images + orphans, pairing.ignored + Counter({"mask": len(pairing.mask_classes) - len(orphans)})


def _get_splits(root: Path, files: list[ImageFile], options: DataOptions) -> list[str]:
    splits = [file.info.split for file in files]
    if any(splits) and not options.split_column:
        reason = "it is in none of the split directories; move it into one, or pass --split_column=none"
        raise_validation_errors(str(root), [f"{file.name}: {reason}" for file in files if not file.info.split])
    return splits if len(set(splits)) > 1 or splits[0] == "test" else [""] * len(files)


def _describe_directories(patients: list[str]) -> str | None:
    return f"subdirectories ({join_examples(filter(None, patients), 2)})" if any(patients) else None


def _list_classes(
    root: Path, pairing: Pairing, options: DataOptions, reference_schema: DataSchema | None
) -> SampleIndex:
    skipped = skip_or_raise(str(root), pairing.problems, options.skip_invalid)
    files, ignored = get_unmasked_files(pairing, keep_orphans=True)
    if options.label_pattern:
        classes = extract_labels([file.name for file in files], options.label_pattern, str(root))
        levels = get_levels(files, with_roles=True)
        levels = [tuple(x for x in path if x != name) for path, name in zip(levels, classes, strict=True)]
        patients = find_case_directories(files, levels, 0)
    else:
        if _has_unlabelled_test_split(files):
            ignored["test image without a class directory"] = sum(file.info.split == "test" for file in files)
            files = [file for file in files if file.info.split != "test"]
        classes, patients = find_classes(
            root, files, options.layout, reference_schema.classes if reference_schema else ()
        )
    labels, class_names = encode_labels([(name,) for name in classes], str(root))
    entries = [
        SampleRef(file.name, file.paths, patient=patient, split=split)
        for file, patient, split in zip(
            files, patients or [""] * len(files), _get_splits(root, files, options), strict=True
        )
    ]
    return SampleIndex(
        entries,
        labels,
        class_names,
        patient_source=_describe_directories(patients),
        ignored_files=ignored,
        skipped_files=skipped,
    )


def _list_masks(root: Path, pairing: Pairing, options: DataOptions, is_scoring: bool) -> SampleIndex:
    images, ignored = pairing.images, pairing.ignored.copy()
    masked_splits = {mask.info.split for masks in (*pairing.masks.values(), pairing.orphans) for mask in masks}
    for split in {"val", "test"} - masked_splits:  # A challenge withholds these masks.
        ignored[f"{split} image without a mask"] = sum(image.info.split == split for image in images)
        images = [image for image in images if image.info.split != split]
    ignored = +ignored
    _reject_shared_masks(root, pairing)
    problems = pairing.problems + [
        (image.name, "it has no mask; add one (it may be empty), or select the images with --image_pattern")
        for image in images
        if image.name not in pairing.masks
    ]
    problems += [(mask.name, "this mask has no image; add the image or remove the mask") for mask in pairing.orphans]
    skipped = skip_or_raise(str(root), problems, options.skip_invalid)
    images = [image for image in images if image.name in pairing.masks]
    patients = _find_patients(root, images, options, is_scoring)
    classes = tuple(dict.fromkeys(name for name, _ in options.parse_mask_patterns() if name))
    class_indices = {name: index for index, name in enumerate(classes, 1)}
    entries = []
    for image, patient, split in zip(images, patients, _get_splits(root, images, options), strict=True):
        masks = pairing.masks[image.name]
        mask_labels = tuple(class_indices[pairing.mask_classes[mask.name]] for mask in masks) if classes else ()
        entries.append(
            SampleRef(image.name, image.paths, tuple(x.paths[0] for x in masks), patient, split, mask_labels)
        )
    index = SampleIndex(
        entries,
        classes=("background", *classes) if classes else (),
        notes=() if classes else _check_merging(root, images, pairing, options),
        patient_source=_describe_directories(patients),
        ignored_files=ignored,
        skipped_files=skipped,
    )
    candidates = (
        directory / "dataset.json" for directory in (root / images[0].name).parents if directory.is_relative_to(root)
    )
    dataset_json = next((path for path in candidates if path.is_file()), None)
    return apply_dataset_json(index, dataset_json) if dataset_json and not classes else index


def _has_unlabelled_test_split(files: list[ImageFile]) -> bool:
    """Whether the test images all lie in one directory that is none of the training images' several."""
    train, test = ({file.info.levels for file in files if file.info.split == split} for split in ("train", "test"))
    return len(train) > 1 and len(test) == 1 and not test <= train and len(min(test)) <= min(map(len, train))


def _reject_shared_masks(root: Path, pairing: Pairing) -> None:
    for mask, owners in pairing.shared_masks[:1]:
        globs = [derive_glob(owner, mask) for owner in owners[:8]]
        raise UserError(
            f"{root}: the mask {mask.name} matches several images ({join_examples(owner.name for owner in owners)}). "
            f"Pass --image_pattern='{globs[0]}' to use one kind, or --image_pattern='{','.join(globs)}' if they are "
            "the channels of one image."
        )


def _check_merging(root: Path, images: list[ImageFile], pairing: Pairing, options: DataOptions) -> tuple[str, ...]:
    """Raises unless the masks of each image are parts of one annotation. Returns the note on merging."""
    images = [image for image in images if len(pairing.masks[image.name]) > 1]
    if images and not options.mask_pattern:
        globs = [[derive_glob(mask, image) for mask in pairing.masks[image.name]] for image in images[:1000]]
        if conflict := find_merge_conflict(
            [[x.paths[0] for x in pairing.masks[image.name]] for image in images], globs
        ):
            raise UserError(
                f"{root} has several masks for each image ({join_examples(globs[0])}), and {conflict}. Pass "
                f"--mask_pattern=GLOB to select one, such as --mask_pattern='{globs[0][0]}'; NAME=GLOB,NAME=GLOB to "
                "make each a class; or GLOB,GLOB to merge them."
            )
    return (f"{len(images):,} images have several masks, which were merged.",) if images else ()


def _find_patients(root: Path, images: list[ImageFile], options: DataOptions, is_scoring: bool) -> list[str]:
    """Returns each image's patient directory, or "". Raises if the subdirectories may be classes instead."""
    levels = get_levels(images, with_roles=False)
    top_names = {path[0] for path in levels if path}
    patients = find_case_directories(images, levels, 0) if options.layout != "masks" else []
    if options.layout == "patients":
        return patients or ["".join(path[:1]) for path in levels]
    if patients:
        return patients if len(set(patients)) < len(patients) else [""] * len(images)
    is_nested = 1 < len(top_names) < len(images)
    is_task_known = is_scoring or options.layout != "auto" or options.mask_pattern
    if is_nested and not is_task_known and classify_directories(top_names) == "class":
        raise UserError(
            f"{root} has both masks and subdirectories ({join_examples(top_names)}). Pass --layout=masks to learn "
            "the masks, --layout=patients to do so with each subdirectory as one patient, or --layout=classes to "
            "learn the subdirectories as classes."
        )
    return [""] * len(images)
