"""Resolves a manifest's cells to files: paths, bare file names, or ids without a suffix."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from medsearch_jax.data.formats.readers import split_suffix
from medsearch_jax.data.sources.discovery import ImageFile, scan_directory
from medsearch_jax.data.sources.names import join_examples
from medsearch_jax.errors import UserError


class FileResolver:
    """Looks files up under `root`, which is scanned only if a cell is no path from it or from `manifest_directory`."""

    def __init__(self, root: Path, manifest_directory: Path) -> None:
        self._root = root
        self._directory = str(root)
        self._bases = list(dict.fromkeys([str(root), str(manifest_directory)]))

    def resolve(self, cell: str, is_mask: bool = False) -> str:
        """Returns the one file or series directory that `cell` identifies.

        If there is none, it returns the cell as a path, and decoding reports that file as missing.
        """
        for base in self._bases:
            if os.path.exists(path := os.path.join(base, cell)):
                return path
        candidates = self._find_candidates(cell.rstrip("/"))
        if not is_mask and "/" not in cell:  # A missing image must not resolve to its mask.
            candidates = [file for file in candidates if file.info.role != "mask"]
        if len(candidates) > 1:  # An id names both an image and its mask.
            candidates = [file for file in candidates if file.has_mask_name == is_mask] or candidates
        if len(candidates) > 1:
            raise UserError(
                f"{cell!r} matches several files in {self._root}: {join_examples(file.name for file in candidates)}. "
                "Pass the directory of the right ones as --image_root, or write paths in the manifest."
            )
        return candidates[0].paths[0] if candidates else path

    def count_unlisted(self, listed_paths: Iterable[str]) -> Counter[str]:
        """Counts the image files that lie beside listed ones, or under a scanned root, and are not listed."""
        listed = set(map(os.path.normpath, listed_paths))
        if "_files" in vars(self):
            paths: Iterable[str] = (file.paths[0] for file in self._files)
        else:
            directories = filter(os.path.isdir, {os.path.dirname(path) or "." for path in listed})
            paths = (os.path.join(x, name) for x in directories for name in os.listdir(x) if _is_image_name(name))
        unlisted = (path for path in map(os.path.normpath, paths) if path not in listed)
        return +Counter({"not listed in the manifest": sum(os.path.dirname(path) not in listed for path in unlisted)})

    @cached_property
    def _files(self) -> list[ImageFile]:
        return scan_directory(self._root).files

    @cached_property
    def _by_name(self) -> dict[str, list[ImageFile]]:
        """Files by name and by stem, and directories of DICOM files by name, each also under its parent's name."""
        series = {}
        for file in self._files:
            directory, _, name = file.name.rpartition("/")
            if directory and split_suffix(name)[1] in ("", ".dcm", ".dicom", ".ima"):
                path = os.path.dirname(file.paths[0])
                series[directory] = ImageFile(directory, (path,), file.info, os.path.basename(path))
        return _index_by_name(series.values()) | _index_by_name(self._files)

    @cached_property
    def _by_path(self) -> dict[str, ImageFile]:
        return {file.name.casefold(): file for file in self._files}

    def _find_candidates(self, cell: str) -> list[ImageFile]:
        """Returns the files whose path ends with `cell`, or the one that `cell` ends with."""
        parts = cell.casefold().split("/")
        # A path from another disk, or a copy that lacks its top directory.
        if not parts[0] or not os.path.isdir(os.path.join(self._directory, cell.partition("/")[0])):
            for start in range(1, len(parts)):
                if file := self._by_path.get("/".join(parts[start:])):
                    return [file]
        ending = "".join(f"/{part}" for part in parts[:-1])
        candidates = self._by_name.get("/".join(parts[-2:]), [])
        return [file for file in candidates if f"/{file.name.casefold()}".rpartition("/")[0].endswith(ending)]


def _index_by_name(files: Iterable[ImageFile]) -> dict[str, list[ImageFile]]:
    by_name = defaultdict(list)
    for file in files:
        *parent, name = file.name.casefold().split("/")[-2:]
        for key in {name, name if split_suffix(file.stem)[1] else file.stem.casefold()}:
            by_name[key].append(file)
            if parent:
                by_name[f"{parent[0]}/{key}"].append(file)
    return dict(by_name)


def _is_image_name(name: str) -> bool:
    return not name.startswith(".") and bool(split_suffix(name)[1])
