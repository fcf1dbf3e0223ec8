"""The array operations behind the ops. Arrays are [batch, *spatial, channels], with one to three spatial axes.

Convolutions, sum pooling and upsampling have a tuned CPU form, and a plain `lax` form for every other platform. The
choice between forms depends only on shapes and the platform, so results are bitwise reproducible.
`experiments/benchmarks/kernel_speed.py` measures what each tuned form gains.
"""

from medsearch_jax.genome.kernels.convolution import convolve, convolve_transposed
from medsearch_jax.genome.kernels.depthwise import convolve_depthwise
from medsearch_jax.genome.kernels.elementwise import elu, sample_uniform
from medsearch_jax.genome.kernels.normalization import compute_moments, normalize, normalize_batch
from medsearch_jax.genome.kernels.pooling import max_pool, repeat_pixels, sum_pool

__all__ = [
    "compute_moments",
    "convolve",
    "convolve_depthwise",
    "convolve_transposed",
    "elu",
    "max_pool",
    "normalize",
    "normalize_batch",
    "repeat_pixels",
    "sample_uniform",
    "sum_pool",
]
