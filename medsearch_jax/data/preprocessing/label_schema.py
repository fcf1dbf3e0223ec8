"""What a network's outputs mean."""

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class LabelSchema:
    """The task, the classes, and how mask files encode them. `masks.codes` defines the codes of values.

    Attributes:
        task: "segmentation" or "classification".
        classes: the background first for segmentation; the positive class last for binary classification.
        multilabel: whether classes may occur together.
        label_column: the manifest column that named the classes, if one did.
        mask_values: each class's grey value or palette index in mask files.
        mask_colours: each class's colour, if masks were coloured.
        mask_reading: "classes" (values are exact), "nearest" (values are blurred) or "foreground" (all but the
            background value are one class).
        merged_values: (code, grey value or palette index, class index) of each further mask value that --classes
            merged into a class or into the background.
        ignore_value: the code or palette index of unannotated pixels.
    """

    task: str
    classes: tuple[str, ...] = ()
    multilabel: bool = False
    _: KW_ONLY
    label_column: str = ""
    mask_values: tuple[float, ...] = ()
    mask_colours: tuple[tuple[int, ...], ...] = ()
    mask_reading: str = "classes"
    merged_values: tuple[tuple[float, float, int], ...] = ()
    ignore_value: float | None = None
