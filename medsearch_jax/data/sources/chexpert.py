"""CheXpert's format, which its CSV files and its TFDS builder share."""

import re
from collections.abc import Container

COMPETITION_FINDINGS = ("Atelectasis", "Cardiomegaly", "Consolidation", "Edema", "Pleural Effusion")

# In the order of the CSV's columns, which is the order of the TFDS builder's label sequence.
FINDINGS = (
    "No Finding",
    "Enlarged Cardiomediastinum",
    "Cardiomegaly",
    "Lung Opacity",
    "Lung Lesion",
    "Edema",
    "Consolidation",
    "Pneumonia",
    "Atelectasis",
    "Pneumothorax",
    "Pleural Effusion",
    "Pleural Other",
    "Fracture",
    "Support Devices",
)


def is_chexpert(columns: Container[str]) -> bool:
    """Whether a table's column keys are those of CheXpert's CSV files."""
    return "path" in columns and all(name.casefold() in columns for name in COMPETITION_FINDINGS)


def parse_patient(name: str) -> str:
    """Returns the patient in a path such as train/patient00001/study1/view1_frontal.jpg, or ""."""
    match = re.search(r"patient\d+", name)
    return match.group() if match else ""
