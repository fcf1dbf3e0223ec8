"""Finds what identifies a sample's patient, and stops when something only may."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from medsearch_jax.data.formats.readers import is_dicom, split_suffix
from medsearch_jax.data.options import DataOptions
from medsearch_jax.data.sources.index import PatientCandidate, SampleIndex, raise_validation_errors
from medsearch_jax.data.sources.names import PATIENT_WORDS, is_missing_value, join_examples, split_words
from medsearch_jax.data.sources.table import Table
from medsearch_jax.errors import UserError

EACH_IMAGE = "--patient_column=none, which makes each image a patient of its own"

_SEPARATOR = r"[ _.-]"
_PART_WORDS = r"slice|frame|z|tile|patch|crop|view|visit|aug"
# Each one's first group is the patient wherever it repeats: patient001 (but not the shard volume_pt1/), 12 of
# 12_left, and x3 of x3_slice07.
_PATIENT_TOKENS = (
    re.compile(
        rf"(?i)(?<![a-z0-9])(?!(?<=[a-z]_)pt\d/)((?:{PATIENT_WORDS}|p){_SEPARATOR}?(?:id{_SEPARATOR}?)?\d+)(?![a-f\d]*\d)"
    ),
    re.compile(rf"([^/]*\d)(?:{_SEPARATOR}?(?:[LR]|O[DS])|{_SEPARATOR}(?i:left|right|l|r))(?:[_.-][^/]*)?$"),
    re.compile(rf"(?i)([^/]*?\d[^/]*?){_SEPARATOR}(?:{_PART_WORDS}){_SEPARATOR}?\d[^/]*$"),
)
_NUMBERED_TOKEN = r"[^/\d]*\d[A-Za-z\d]*"
_MAX_TOKEN_COUNT = 3
_UID = re.compile(r"\d+(\.\d+){5}")
_ID_HEADER = re.compile(
    r"(id|uid|guid)$|(?<![a-z])(id|no|nr|num|number|accession|study|exam|visit|encounter|series|scan|slide|lesion|"
    r"donor|specimen|animal|volunteer|child|video|group)(?![a-z])"
)
_ATTRIBUTE_HEADER = re.compile(
    r"(?<![a-z])(class|label|category|age|date|time|year|size|type|fold|slice|frame|count|of|site|scanner|"
    r"(instance|series) number|hospital (id|name)|cent(er|re)|rad|rater|reader|annotator|icd\d*|diagnosis|stage|"
    r"grade|model|description)(?![a-z])"
)
_ID_VALUE = re.compile(r"[A-Za-z][A-Za-z_-]*\d[\w.-]*|\d+(\.\d+){5,}|[0-9a-f-]{16,}")
_MIN_ID_COUNT = 5
_MIN_REPEATED_FRACTION = 0.05


def identify_patients(index: SampleIndex, options: DataOptions, source: str, is_training: bool) -> SampleIndex:
    """Applies the patient flags, or else reads patients from the names of files that have none yet.

    Raises:
        UserError: for training, if an unused column or token repeats like a patient id and the split depends on it.
    """
    names = [entry.name for entry in index.entries]
    if options.patient_column == "none":
        return index.assign_patients([""] * len(names), EACH_IMAGE)
    if options.patient_pattern:
        patients = _extract_tokens(names, re.compile(options.patient_pattern))
        reason = f"--patient_pattern={options.patient_pattern} does not match it"
        raise_validation_errors(source, [f"{name}: {reason}" for name, x in zip(names, patients, strict=True) if not x])
        return index.assign_patients(patients, f"--patient_pattern={options.patient_pattern}")
    first_image = index.entries[0].image if names else ()
    if callable(first_image) or not first_image or (index.patient_source or "").startswith("the column"):
        return index
    scopes = _get_scopes(index)
    stems = [split_suffix(name)[0] for name in names]
    for pattern in _PATIENT_TOKENS if not index.patient_source else _PATIENT_TOKENS[:1]:
        patients = [" ".join(re.findall(r"[^\W\d_]+|\d+", x.casefold())) for x in _extract_tokens(stems, pattern)]
        is_coarser = not index.patient_source or len(set(patients)) < len({x.patient for x in index.entries})
        if is_coarser and sum(map(bool, patients)) > len(names) / 2 and _is_repeated_identifier(patients, scopes):
            examples = join_examples(filter(None, _extract_tokens(stems[:1000], pattern)), 2)
            return index.assign_patients(patients, f"a token in the file paths ({examples})")
    if index.patient_source or _has_dicom_identity(first_image[0]):
        return index
    candidate = index.patient_candidate or _find_identifier_token(stems, scopes)
    return _question_candidate(index, candidate, source, is_training) if candidate else index


def find_identifier_column(table: Table, keys: Sequence[str], rows: Sequence[int]) -> PatientCandidate | None:
    """Returns the column among `keys` that repeats over `rows` like an id, with the fewest values if several do."""
    candidates = []
    for key in keys:
        header = table.headers[key]
        if _ATTRIBUTE_HEADER.search(words := split_words(header)):
            continue
        values = ["" if is_missing_value(cell := table.columns[key][row]) else cell for row in rows]
        distinct = set(values) - {""}
        is_named_id = _ID_HEADER.search(words) and (words.endswith("id") or all(re.search(r"\d", x) for x in distinct))
        if _MIN_ID_COUNT <= len(distinct) < sum(map(bool, values)) and (
            is_named_id or all(map(_ID_VALUE.fullmatch, distinct))
        ):
            candidates.append(PatientCandidate(f"the column {header!r}", f"--patient_column={header!r}", values))
    return min(candidates, key=lambda candidate: len(set(candidate.values)), default=None)


def _extract_tokens(names: Sequence[str], pattern: re.Pattern[str]) -> list[str]:
    return [(match[1] or "") if (match := pattern.search(name)) else "" for name in names]


def _get_scopes(index: SampleIndex) -> list[tuple[str, int]]:
    """Returns each entry's split and exclusive class, within which a running number does not repeat."""
    has_classes = index.labels is not None and not index.multilabel
    classes = index.labels.argmax(1).tolist() if index.labels is not None and has_classes else [0] * len(index.entries)
    return [(entry.split, label) for entry, label in zip(index.entries, classes, strict=True)]


def _is_repeated_identifier(values: Sequence[str], scopes: Sequence[object]) -> bool:
    """Whether `values` repeat, other than as a running number that restarts in each scope."""
    counts = Counter((scope, value) for scope, value in zip(scopes, values, strict=True) if value)
    distinct_count = len({value for _, value in counts})
    if distinct_count < 2 or distinct_count == counts.total():
        return False
    if len(counts) < counts.total():
        return True
    numbers = defaultdict(list)
    for scope, value in counts:
        numbers[scope].append(int(re.findall(r"\d+", value)[-1]))
    return not all(min(group) <= 1 and max(group) <= 1.5 * len(group) for group in numbers.values())


def _has_dicom_identity(path: str) -> bool:
    """Whether the header will give the patient. A directory is a series."""
    return os.path.isdir(path) or (os.path.isfile(path) and is_dicom(path))


def _find_identifier_token(stems: Sequence[str], scopes: Sequence[object]) -> PatientCandidate | None:
    """Finds the first number that varies among the file names, if it repeats and more of the name follows it."""
    file_names = [stem.rpartition("/")[2] for stem in stems]
    if _UID.search(file_names[0]):
        return None
    for token_count in range(1, _MAX_TOKEN_COUNT + 1):
        prefix = _NUMBERED_TOKEN + rf"{_SEPARATOR}{_NUMBERED_TOKEN}" * (token_count - 1)
        values = _extract_tokens(file_names, re.compile(rf"^({prefix}){_SEPARATOR}"))
        if sum(map(bool, values)) < 0.9 * len(values):
            return None
        if len(set(values)) >= max(_MIN_ID_COUNT, len(set(scopes)) + 1):
            repeat_count = sum(count - 1 for (_, x), count in Counter(zip(scopes, values, strict=True)).items() if x)
            if repeat_count <= _MIN_REPEATED_FRACTION * len(values):
                return None
            return PatientCandidate("the start of the file names", f"--patient_pattern='({prefix})[^/]*$'", values)
    return None


def _question_candidate(index: SampleIndex, candidate: PatientCandidate, source: str, is_training: bool) -> SampleIndex:
    """Raises unless the data's own split is complete and keeps the candidate's values apart."""
    pairs = {(value, entry.split) for value, entry in zip(candidate.values, index.entries, strict=True) if value}
    distinct = {value for value, _ in pairs}
    finding = (
        f"{candidate.description} repeats like an identifier ({len(distinct):,} values for {len(index.entries):,} "
        f"images: {join_examples(distinct, 3)})"
    )
    if not is_training or (len(pairs) == len(distinct) and any(split == "val" for _, split in pairs)):
        return index.add_notes(f"{finding[0].upper()}{finding[1:]}. If it is the patient, pass {candidate.flag}.")
    raise UserError(
        f"{source}: {finding}. If it identifies patients, pass {candidate.flag}, so that none is in two splits. "
        "If every image is a patient of its own, pass --patient_column=none."
    )
