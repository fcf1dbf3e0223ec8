"""The CPU's 2D convolution with unit strides, tuned for few channels and small batches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from medsearch_jax.genome.kernels.layout import pad_spatial
from medsearch_jax.genome.window import Padding

FULL_SPEED_CHANNELS = 32  # The number of output channels from which XLA's convolution fills the vector unit.
# A kernel's gradient multiplies shifted copies of the arrays. Past this many values, it makes them in chunks of
# CHUNK_PIXELS pixels, which stay in the cache.
MAX_UNCHUNKED_VALUES = 2**20
CHUNK_PIXELS = 512


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve_unit_stride(x: Array, kernel: Array, padding: Padding) -> Array:
    """Convolves [batch, height, width, in_channels] with a [rows, columns, in_channels, out_channels] kernel."""
    return _convolve_column_blocks(x, kernel, padding)


def _convolve(x: Array, kernel: Array, padding: Padding, column_stride: int = 1) -> Array:
    return lax.conv_general_dilated(x, kernel, (1, column_stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _convolve_column_blocks(x: Array, kernel: Array, padding: Padding) -> Array:
    """Computes a block of adjacent output columns as the channels of one pixel, to fill the vector unit."""
    out_channels = kernel.shape[-1]
    width = x.shape[2] + sum(padding[1]) - kernel.shape[1] + 1
    max_block = max(FULL_SPEED_CHANNELS // out_channels, 1)
    block = next(block for block in (4, 2, 1) if block <= max_block and width % block == 0)
    shifted = [pad_spatial(kernel, [(offset, block - 1 - offset)]) for offset in range(block)]
    return _convolve(x, lax.concatenate(shifted, 3), padding, block).reshape(len(x), -1, width, out_channels)


def _transpose_padding(padding: Padding, kernel_shape: tuple[int, ...]) -> Padding:
    return tuple(
        (size - 1 - before, size - 1 - after) for size, (before, after) in zip(kernel_shape, padding, strict=False)
    )


def _compute_gradients(padding: Padding, residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, kernel = residuals
    flipped = lax.rev(kernel, (0, 1)).swapaxes(2, 3)
    input_gradient = _convolve_column_blocks(cotangent, flipped, _transpose_padding(padding, kernel.shape))
    return input_gradient, _compute_kernel_gradient(x, kernel, cotangent, padding)


def _compute_kernel_gradient(x: Array, kernel: Array, cotangent: Array, padding: Padding) -> Array:
    """Multiplies the column shifts of `x` by the row shifts of `cotangent`.

    XLA's own form is as fast for 3x3 kernels on 16 channels or more, and slower for larger kernels or fewer channels.
    """
    rows, columns, in_channels, out_channels = kernel.shape
    is_small = columns * x.size + rows * cotangent.size <= MAX_UNCHUNKED_VALUES
    multiply = _multiply_shifts if is_small else _multiply_shifts_in_chunks
    row_padding, _ = _transpose_padding(padding, kernel.shape)
    product = multiply(pad_spatial(x, [(0, 0), padding[1]]), pad_spatial(cotangent, [row_padding]))
    return product.reshape(columns, in_channels, rows, out_channels).transpose(2, 0, 1, 3).astype(kernel.dtype)


def _multiply_shifts(x: Array, cotangent: Array) -> Array:
    """Sums the outer products of the shifted arrays over all pixels.

    Args:
      x: [batch, height, width + columns - 1, in_channels].
      cotangent: [batch, height + rows - 1, width, out_channels].

    Returns:
      float32 [1, columns * in_channels, rows * out_channels].
    """
    height, width = x.shape[1], cotangent.shape[2]
    column_starts, row_starts = range(x.shape[2] - width + 1), range(cotangent.shape[1] - height, -1, -1)
    column_shifts = [lax.slice_in_dim(x, start, start + width, axis=2) for start in column_starts]
    row_shifts = [lax.slice_in_dim(cotangent, start, start + height, axis=1) for start in row_starts]
    # With a batch axis, XLA passes the transposed operand to its matrix library without copying it.
    left, right = (
        lax.concatenate(shifts, 3).reshape(1, len(x) * height * width, -1) for shifts in (column_shifts, row_shifts)
    )
    return lax.dot_general(left, right, (((1,), (1,)), ((0,), (0,))), preferred_element_type=jnp.float32)


def _multiply_shifts_in_chunks(x: Array, cotangent: Array) -> Array:
    """`_multiply_shifts` as a loop over chunks, each of several rows of one image or of several whole images."""
    (batch_size, height), width = x.shape[:2], cotangent.shape[2]
    image_chunk_count, images_per_chunk = _split_evenly(batch_size, CHUNK_PIXELS // (height * width))
    row_chunk_count, rows_per_chunk = _split_evenly(height, CHUNK_PIXELS // width)
    padding = [(0, image_chunk_count * images_per_chunk - batch_size), (0, row_chunk_count * rows_per_chunk - height)]
    arrays = [pad_spatial(array[None], padding)[0] for array in (x, cotangent)]
    sizes = [(images_per_chunk, array.shape[1] - height + rows_per_chunk, *array.shape[2:]) for array in (x, cotangent)]
    starts = np.indices((image_chunk_count, row_chunk_count)).reshape(2, -1) * [[images_per_chunk], [rows_per_chunk]]

    def add_chunk(total: Array, start: tuple[Array, Array]) -> tuple[Array, None]:
        chunks = [
            lax.dynamic_slice(array, (*start, 0, 0), size, allow_negative_indices=False)
            for array, size in zip(arrays, sizes, strict=True)
        ]
        return total + _multiply_shifts(*chunks), None

    zeros = jnp.zeros_like(jax.eval_shape(_multiply_shifts, x, cotangent))
    return lax.scan(add_chunk, zeros, tuple(starts))[0]


def _split_evenly(size: int, max_chunk_size: int) -> tuple[int, int]:
    """Returns the number and size of the equal chunks that cover `size` with the least padding."""
    chunk_count = -(-size // max(max_chunk_size, 1))
    return chunk_count, -(-size // chunk_count)


convolve_unit_stride.defvjp(
    lambda x, kernel, padding: (_convolve_column_blocks(x, kernel, padding), (x, kernel)), _compute_gradients
)
