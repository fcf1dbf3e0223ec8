"""The conventions of file, directory and column names: splits, roles, views and identifiers."""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile

MASK_WORDS = r"masks?|labels?|segs?|segmentations?|annotations?|gts?|ground[ _-]?truths?|manual\d?"
IMAGE_WORDS = r"images?|imgs?|imaging|volumes?|scans?|originals?"
SPLIT_WORDS = r"train(?:ing)?|val(?:id|idation)?|test(?:ing)?"
PATIENT_WORDS = r"patient|subject|participant|person|subj|mrn|pid|case|pat|sub|pt"
SEQUENCE_WORDS = r"t1(?:ce|c|n|gd|w)?|t2(?:w|f|star)?|flair|adc|dwi|hbv|swi|pd|ct|pet|suv"

_SPLITS = {
    **dict.fromkeys(("train", "training", "trn", "tr"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "tst", "ts", "holdout"), "test"),
}
_MISSING_VALUES = frozenset(
    ("", "na", "n/a", "<na>", "nan", "null", "?", "missing", "#n/a", "#ref!", "#value!", "#div/0!", "#name?", "#num!")
)
_VIEW = re.compile(
    rf"axial|coronal|sagittal|transverse|frontal|lateral|ap|pa|cc|mlo|left|right|\d+x|view ?\d*|{SEQUENCE_WORDS}"
)
_SHARD = re.compile(
    r"(?:.* )?(?:part|shard|batch|chunk|fold|subset|archive|disk|zip|folder|set|data|images|imgs)(?: ?\d+| [a-z])"
    r"(?: of \d+)?|.* pt ?\d"
)
_CASE = re.compile(rf"(?:.* )?(?:{PATIENT_WORDS}|p|id|study|scan|exam|series|slide) ?\d.*")
_NUMBERED_CLASS = re.compile(r"(?<![a-z])(class|grade|stage|type|label|level|category|score)")
_MAX_NUMBERED_CLASSES = 10


def split_words(name: str) -> str:
    """Returns `name` in lower case, with one space between its words: "imagesTr_2" gives "images tr 2"."""
    return " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).casefold().split())


def parse_split(text: str) -> str:
    """Returns the split that a cell or a directory name spells ("Validation", "train_set"), or ""."""
    word = re.sub(r"[\s_-]", "", text.casefold())
    return _SPLITS.get(re.sub(r"(data)?(set)?$", "", word, count=1), "")


def is_missing_value(cell: str) -> bool:
    """Whether a cell is empty, or is how R, pandas, SQL or a spreadsheet writes a missing value."""
    return cell.casefold() in _MISSING_VALUES


def classify_directories(names: Collection[str]) -> str:
    """Decides what sibling directories stand for: "view", "shard", "case", or "class" if they are none of those."""
    words = [split_words(name) for name in names]
    if all(map(_VIEW.fullmatch, words)):
        return "view"
    if all(map(_SHARD.fullmatch, words)):
        return "shard"
    has_one_number = len(words) > 1 and len({re.sub(r"\D", "", word) for word in words}) == 1  # p53_pos, p53_neg
    if has_one_number or any(map(_NUMBERED_CLASS.search, words)):
        return "class"
    digit_count = 1 if len(words) > _MAX_NUMBERED_CLASSES else 3
    numbered = re.compile(rf"(\d\D*){{{digit_count}}}")
    return "case" if all(_CASE.fullmatch(word) or numbered.search(word) for word in words) else "class"


def get_natural_key(name: str) -> list[str | int]:
    """Returns a sort key that puts slice2 before slice10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name.casefold()))]


def count_shared_levels(paths: Iterable[Sequence[str]]) -> int:
    """Counts the leading directories that all `paths` have in common."""
    return sum(1 for _ in takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False)))


def compile_glob(glob: str) -> re.Pattern[str]:
    """Compiles a glob that `fullmatch` applies to a relative path, ignoring case.

    The glob matches the path's last components. `*` and `?` stay within one component, and `**` spans several.
    Unlike in `glob.translate`, the leading directories and each wildcard are a group, and brackets are literal.
    """
    wildcards = {"**/": "((?:.*/)?)", "**": "(.*)", "*": "([^/]*)", "?": "([^/])"}
    parts = re.split(r"(\*\*/?|[*?])", glob.replace("\\", "/").removeprefix("./"))
    return re.compile("((?:.*/)?)" + "".join(wildcards.get(part) or re.escape(part) for part in parts), re.IGNORECASE)


def join_examples(names: Iterable[str], limit: int = 4) -> str:
    """Lists the first `limit` distinct names in natural order, for a message."""
    ordered = sorted(set(names), key=get_natural_key)
    return ", ".join(ordered[:limit]) + (", ..." if len(ordered) > limit else "")
