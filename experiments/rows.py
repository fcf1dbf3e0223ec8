"""The data sets of our tables, each with its size limit, our target and the published scores."""

from typing import NamedTuple


class DatasetConfig(NamedTuple):
    path: str  # Relative to --data_root.
    max_params: int | None
    metric: str
    target: float
    published_scores: str


DATASETS = {
    "lung": DatasetConfig("lung_ct/manifest.csv", 7_600, "dice", 0.986, "GA-UNet 0.9812 (76 k); U-Net 0.9843 (31 M)"),
    "nuclei": DatasetConfig("dsb2018_128/manifest.csv", 15_000, "dice", 0.905, "GA-UNet 0.9018 (149 k)"),
    "liver": DatasetConfig("liver_ct/manifest.csv", 20_000, "dice", 0.9886, "GA-UNet 0.9788 (207 k); U-Net 0.9886"),
    "liver_by_scan": DatasetConfig("liver_ct/by_scan.csv", None, "dice", 0.90, ""),
    "pneumonia": DatasetConfig(
        "medmnist/pneumoniamnist.npz", 100_000, "auc", 0.985, "AutoKeras 0.947; Google AutoML 0.991"
    ),
    "breast": DatasetConfig("medmnist/breastmnist.npz", 100_000, "auc", 0.92, "ResNet-18 0.901; Google AutoML 0.919"),
    "chest": DatasetConfig("nih_cxr/manifest.csv", None, "auc", 0.75, ""),
}
