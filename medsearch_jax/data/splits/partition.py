"""Stratified splits and folds that keep groups together."""

import math
from collections.abc import Sequence

import numpy as np

from medsearch_jax.data.splits.groups import SampleGroups
from medsearch_jax.errors import UserError

_BLOCK_COUNT = 10
_GAP_FRACTION = 0.2  # Of a block.
_MAX_GAP_SLICES = 10
_DOMINANT_FRACTION = 0.9


def make_split(
    source_split: np.ndarray,
    sample_groups: SampleGroups,
    strata: np.ndarray,
    seed: int,
    source: str,
    has_patients: bool,
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Returns each row's split and group, and notes for the user.

    Args:
        source_split: the split that the data gives each row, or all "".
        strata: [N, K] bool, the classes in each row.
        has_patients: whether anything identifies the patients.
    """
    split, groups, notes = source_split.astype("<U6"), sample_groups.groups.copy(), list[str]()
    if (split == "").all():
        pool, fractions = np.arange(len(split)), {"train": 0.7, "val": 0.1, "test": 0.2}
    else:
        notes += _drop_leaks(split, sample_groups)
        pool, fractions = np.flatnonzero(split == "train"), {"train": 0.9, "val": 0.1}
        if not len(pool):
            cause = "every training image shares its patient or its pixels with val or test"
            raise UserError(
                f"{source}: {cause if 'train' in source_split else 'no image is marked as train'}. Correct the "
                "split or the patients, or pass --split_column=none for an automatic split."
            )
        if "val" in split:
            return split, groups, notes
    if len(pool) < len(fractions):
        raise UserError(f"{source}: {len(pool)} images cannot fill {', '.join(fractions)}. Add more images.")
    parts, blocks = partition(pool, sample_groups, strata, list(fractions.values()), seed)
    split[pool] = np.array([*fractions, "unused"])[parts]
    percent = "/".join(f"{fraction * 100:.0f}" for fraction in fractions.values())
    if blocks is None:
        kept = "patients, volumes and near-duplicates" if has_patients else "volumes and near-duplicates"
        notes.append(f"Split {percent} into {'/'.join(fractions)}, keeping {kept} together.")
    else:
        groups[pool] = groups.max() + 1 + blocks
        notes.append(
            f"Too few separate patients or scans to split by, so {'/'.join(fractions)} are contiguous blocks of "
            f"slices, with {(parts < 0).sum()} left out as gaps. Scores will be better than on new patients."
        )
    return split, np.unique(groups, return_inverse=True)[1], notes


def _drop_leaks(split: np.ndarray, sample_groups: SampleGroups) -> list[str]:
    """Marks as unused the rows whose patient or pixels are also in a later split."""
    notes = []
    for name, later in (("train", ("val", "test")), ("val", ("test",))):
        held_out = np.isin(split, later)
        for what, ids in (("patient", sample_groups.patients), ("exact copy", sample_groups.duplicate_ids)):
            leaking = (split == name) & np.isin(ids, ids[held_out])
            split[leaking] = "unused"
            if count := int(leaking.sum()):
                images = "image" if count == 1 else "images"
                notes.append(f"Left out {count:,} {name} {images} whose {what} is in {' or '.join(later)}.")
    return notes


def partition(
    pool: np.ndarray,
    sample_groups: SampleGroups,
    strata: np.ndarray,
    fractions: Sequence[float],
    seed: int,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the part of each row of `pool` (-1 in a gap), and its block if groups were too few to split by."""
    members = np.unique(sample_groups.groups[pool], return_inverse=True)[1]
    patients = sample_groups.patients[pool]
    if members.max() + 1 >= len(fractions) and not _is_mostly_chained(members, patients, strata[pool]):
        return _assign_groups(members, strata[pool], fractions, seed), None
    rank = _rank_slices(pool, sample_groups)
    first = np.full(patients.max() + 1, len(pool))
    np.minimum.at(first, patients, rank)
    order = np.lexsort((rank, first[patients], members))
    runs = np.cumsum(np.diff(patients[order], prepend=patients[order[0]]) != 0)
    if runs[-1] + 1 < len(fractions):  # Only then may a patient span two parts.
        runs = np.arange(len(pool))
    large = max(1, int((np.bincount(members) > len(pool) / 10).sum()))
    count = max(len(fractions), min(_BLOCK_COUNT * large, len(pool) // 2, runs[-1] + 1))
    blocks = np.empty(len(pool), np.int64)
    blocks[order] = runs * count // (runs[-1] + 1)
    parts = _assign_groups(blocks, strata[pool], fractions, seed)
    width = min(math.ceil(_GAP_FRACTION * len(pool) / count), _MAX_GAP_SLICES)
    parts[order] = _insert_gaps(parts[order], pool[order], sample_groups, width)
    return parts, blocks


def _rank_slices(pool: np.ndarray, sample_groups: SampleGroups) -> np.ndarray:
    """Returns each row's rank in its scan: as listed, unless near-duplicates lie far apart in the list."""
    pairs = np.searchsorted(pool, sample_groups.near_pairs[np.isin(sample_groups.near_pairs, pool).all(1)])
    if not len(pairs) or np.median(pairs[:, 1] - pairs[:, 0]) < len(pool) / 8:
        return np.arange(len(pool))
    from scipy.sparse import csgraph, csr_array

    graph = csr_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(pool), len(pool)))
    return np.argsort(csgraph.reverse_cuthill_mckee(graph))


def _is_mostly_chained(members: np.ndarray, patients: np.ndarray, strata: np.ndarray) -> bool:
    """Whether most rows are of classes that similarity alone has joined into one group each."""
    chained = np.zeros(len(members), bool)
    for rows in (~chained, *strata.T):
        if rows.any():
            dominant = rows & (members == np.bincount(members[rows]).argmax())
            if dominant.sum() > _DOMINANT_FRACTION * rows.sum() and len(np.unique(patients[dominant])) > 2:
                chained |= dominant
    return bool(chained.mean() > _DOMINANT_FRACTION)


def _assign_groups(groups: np.ndarray, strata: np.ndarray, fractions: Sequence[float], seed: int) -> np.ndarray:
    """Assigns groups, those with the rarest class first, each to the part that most lacks that class.

    This is iterative stratification (Sechidis et al. 2011), on groups.
    """
    strata = np.column_stack([strata, ~strata.any(1)])
    loads = np.stack([np.bincount(groups, column) for column in strata.T], axis=1).astype(np.float32)
    sizes, totals, target = np.bincount(groups), loads.sum(0), np.array(fractions)
    rarest = np.where(loads > 0, totals, np.inf).argmin(1)
    generator = np.random.default_rng(seed)
    # Groups that could overfill a part go first. Sorting all by size would give val the small ones.
    large_sizes = np.where(sizes > target.min() * len(groups) / 2, sizes, 0)
    order = np.lexsort((generator.random(len(sizes)), rarest, totals[rarest], -large_sizes))
    order = order[sizes[order] > 0]
    part_loads, rows = np.zeros((len(fractions), strata.shape[1])), [0] * len(fractions)
    parts, choices = np.zeros(len(sizes), np.int64), range(len(fractions))
    for assigned_count, group in enumerate(order.tolist()):
        stratum, size = rarest[group], int(sizes[group])
        stratum_loads, load = part_loads[:, stratum].tolist(), float(loads[group, stratum])
        empty = [part for part in choices if not rows[part]]
        allowed = empty if len(order) - assigned_count <= len(empty) else choices
        if (
            totals[stratum] >= len(fractions) * load
            and not large_sizes[group]
            and min(stratum_loads) == 0 < max(stratum_loads)
        ):
            allowed = [part for part in allowed if not stratum_loads[part]] or allowed  # Each part sees each class.
        part = min(
            allowed, key=lambda p: ((stratum_loads[p] + load / 2) / fractions[p], (rows[p] + size / 2) / fractions[p])
        )
        parts[group] = part
        part_loads[part] += loads[group]
        rows[part] += size
    return parts[groups]


def _insert_gaps(parts: np.ndarray, rows: np.ndarray, sample_groups: SampleGroups, width: int) -> np.ndarray:
    """Sets to -1 the earlier part's rows where two parts meet, and its copies of later parts' rows.

    Near-duplicates are dropped too, unless they are most of the part, as where all images of a class look alike.
    """
    groups, duplicate_ids = sample_groups.groups[rows], sample_groups.duplicate_ids[rows]
    gap = np.zeros(len(parts), bool)
    edges = np.flatnonzero((parts[1:] != parts[:-1]) & (groups[1:] == groups[:-1])) + 1
    for edge in edges.tolist():
        start = max(0, edge - width) if parts[edge - 1] < parts[edge] else edge
        gap[start : start + width] = True
    result = parts.copy()
    for part in range(parts.max()):
        is_member, later = parts == part, parts > part
        has_duplicate = np.isin(duplicate_ids, duplicate_ids[later])
        for dropped, max_fraction in (
            (has_duplicate, 1),
            (has_duplicate | gap, 1),
            (sample_groups.find_duplicates_of(rows[later])[rows], 0.5),
        ):
            if dropped[is_member].mean() < max_fraction:
                result[is_member & dropped] = -1
    return result
