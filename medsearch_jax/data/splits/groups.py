"""Which rows must stay together: a patient's, a volume's, and copies of one image."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class SampleGroups:
    """How rows are related.

    Attributes:
        patients: [N] rows with one number are of one patient or one volume.
        duplicate_ids: [N] rows with one number are identical images.
        near_pairs: [pairs, 2] rows that are near-duplicates.
        groups: [N] the connected sets of all three.
    """

    patients: np.ndarray
    duplicate_ids: np.ndarray
    near_pairs: np.ndarray
    groups: np.ndarray

    def find_duplicates_of(self, rows: np.ndarray) -> np.ndarray:
        """[N] bool: which rows are one of `rows`, or a copy or near-duplicate of one."""
        is_selected = np.isin(self.duplicate_ids, self.duplicate_ids[rows])
        has_duplicate = is_selected.copy()
        for one, other in (self.near_pairs.T, self.near_pairs.T[::-1]):
            has_duplicate[one[is_selected[other]]] = True
        return has_duplicate


def find_dicom_patients(
    patient_ids: np.ndarray, study_ids: np.ndarray, is_fallback: bool
) -> tuple[np.ndarray, str | None]:
    """Chooses between DICOM's PatientID and StudyInstanceUID.

    One value shared by all samples is an anonymizer's placeholder, unless nothing tells them apart.

    Args:
        patient_ids: [samples] uint64 hashes, 0 where the tag is empty or a known placeholder.
        study_ids: likewise.
        is_fallback: whether nothing else identifies the patients. Only then are studies used.

    Returns:
        [samples] uint64, equal within a patient and 0 if unknown, and the tags used, as a noun phrase.
    """
    patient_count, study_count = (len(np.unique(ids[ids > 0])) for ids in (patient_ids, study_ids))
    if patient_count == 1 and (study_count > 1 or not is_fallback):
        patient_ids = np.zeros_like(patient_ids)
    uses_study = (patient_ids == 0) & (study_ids > 0) & is_fallback
    tags = ["PatientID"] * bool(patient_ids.any()) + ["StudyInstanceUID (PatientID is a placeholder)"] * bool(
        uses_study.any()
    )
    return np.where(uses_study, study_ids, patient_ids), f"DICOM's {' and '.join(tags)}" if tags else None


def find_sample_groups(index: dict[str, np.ndarray], patients: list[str], dicom_patients: np.ndarray) -> SampleGroups:
    """Relates the rows of `Decoded.index`, given each sample's patient from the source and from its header."""
    scans, pairs = index["scans"], index["near_pairs"]
    rows = np.arange(len(scans))
    numbers = {"": 0}
    patient_numbers = np.array([numbers.setdefault(patient, len(numbers)) for patient in patients])
    links = [_link_equal_values(patient_numbers, 0), _link_equal_values(dicom_patients, 0)]
    patient_ids = label_components(len(patients), np.concatenate(links))[scans]
    # Every scan has the same empty slices at its ends, and they must not link patients.
    has_other_rows = np.bincount(patient_ids)[patient_ids] > 1
    duplicate_ids = np.where(index["blank"] & has_other_rows, rows, _find_first_indices(index["hashes"]))
    links = [
        _link_equal_values(patient_ids, -1),
        np.stack([rows, duplicate_ids], 1),
        _filter_weak_pairs(pairs, patient_ids),
    ]
    return SampleGroups(patient_ids, duplicate_ids, pairs, label_components(len(rows), np.concatenate(links)))


def _find_first_indices(values: np.ndarray) -> np.ndarray:
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def _link_equal_values(values: np.ndarray, unknown: object) -> np.ndarray:
    """Returns pairs of each index and the first with its value."""
    return np.stack([np.arange(len(values)), _find_first_indices(values)], 1)[values != unknown]


def _filter_weak_pairs(pairs: np.ndarray, patient_ids: np.ndarray) -> np.ndarray:
    """Drops pairs between two patients who resemble each other in under an eighth of their slices."""
    sizes = np.bincount(patient_ids)
    slices: np.ndarray = sizes[patient_ids[pairs]]
    pairs = np.where(slices[:, :1] <= slices[:, 1:], pairs, pairs[:, ::-1])
    smaller, larger = patient_ids[pairs.T]
    patient_pairs = np.unique(smaller * len(sizes) + larger, return_inverse=True)[1]
    matched = np.bincount(np.unique(patient_pairs * len(patient_ids) + pairs[:, 0]) // len(patient_ids))
    return pairs[matched[patient_pairs] >= sizes[smaller] // 8]


def label_components(count: int, links: np.ndarray) -> np.ndarray:
    """Returns [count] numbers of the connected components of [links, 2] edges, in the order of their first rows."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(links), bool), tuple(links.T)), shape=(count, count))
    return np.asarray(csgraph.connected_components(graph, directed=False)[1], np.int64)
