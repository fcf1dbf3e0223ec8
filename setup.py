"""Packaging for medsearch_jax."""

from pathlib import Path

from setuptools import find_packages, setup

DEMO = ["nilearn>=0.14"]
EXPERIMENTS = ["matplotlib>=3.11"]
EXPORT = ["onnx>=1.24", "onnxruntime>=1.32"]

setup(
    name="medsearch_jax",
    version="0.1.0",
    description="Finds small, accurate neural networks for medical images.",
    long_description=(Path(__file__).parent / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.14",  # onnxruntime has no build for 3.15 yet.
    packages=find_packages(include=["medsearch_jax", "medsearch_jax.*"]),
    package_data={"medsearch_jax": ["py.typed", "report/*.html", "report/*.css"]},
    install_requires=[
        "absl-py>=2.5",
        "filelock>=4.7",
        "flax>=0.12.13",
        "imagecodecs>=2027.1",  # tifffile needs it for LZW and JPEG.
        "importlib_resources>=7.1",  # TFDS imports it without declaring it.
        "jax>=0.12.2",
        "jinja2>=3.1",
        "nibabel>=5.5",
        "numpy>=2.5",
        "optax>=0.2.9",
        "orbax-checkpoint>=0.12.14",
        "pillow>=13.1",
        "psutil>=7.2",
        "pydicom>=3.0",
        "pylibjpeg>=2.1",
        "pylibjpeg-libjpeg>=2.5",
        "pylibjpeg-openjpeg>=2.6",
        "rich>=15",
        "scipy>=1.18",
        "SimpleITK>=2.6",
        "tensorflow-datasets>=4.9.10",
        "tensorstore>=0.1.87",
        "threadpoolctl>=3.8",
        "tifffile>=2027.1",
        *EXPORT,
    ],
    extras_require={
        "cuda": ["jax[cuda]"],
        "cuda13": ["jax[cuda13]"],
        "demo": DEMO,
        "experiments": EXPERIMENTS,
        "ray": ["ray>=2.61"],
        "tensorflow": ["tensorflow>=2.22", "numpy<2.6"],  # TensorFlow 2.22 fails to import on NumPy 2.6.
        "test": [
            "pytest>=9.2",
            "pytest-xdist>=3.9",
            "ruff>=0.17",
            "mypy>=2.5",
            "import-linter>=2.18",
            "scikit-learn>=1.10",
            *DEMO,
            *EXPERIMENTS,
        ],
    },
    entry_points={"console_scripts": ["medsearch=medsearch_jax.cli.main:main"]},
)
