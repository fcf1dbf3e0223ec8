"""The Flax module that runs any genome, in training and in prediction."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from medsearch_jax.genome import Context, Genome, Op, Weight

_SEED_INCREMENT = np.uint32(0x632BE5AB)  # Odd, so that every node gets a distinct dropout seed.


class Layer(nn.Module):
    """One node of a genome.

    Attributes:
      op: the node's operation.
      weights: the name and specification of each of its variables.
      momentum: the weight of the stored `batch_stats` in their running average.
    """

    op: Op
    weights: tuple[tuple[str, Weight], ...]
    momentum: float

    @nn.compact
    def __call__(self, inputs: list[Array], context: Context) -> Array:
        """Applies the op to `[batch, *spatial, channels]` inputs, with parameters cast to their dtype."""
        arrays = {}
        for name, weight in self.weights:
            value = self.variable(weight.collection, name, self._initialize, weight).value
            arrays[name] = value.astype(inputs[0].dtype) if weight.collection == "params" else value
        if context.training and not context.use_running_average:
            statistics = jax.lax.stop_gradient(self.op.statistics(inputs))
            if self.is_mutable_collection("batch_stats") and not self.is_initializing():
                for name, value in statistics.items():
                    average = self.momentum * arrays[name] + (1 - self.momentum) * value if self.momentum else value
                    self.put_variable("batch_stats", name, average)
            arrays |= statistics
        return self.op.forward(arrays, inputs, context)

    def _initialize(self, weight: Weight) -> Array:
        return weight.mean + weight.std * jax.random.normal(self.make_rng("params"), weight.shape, jnp.float32)


class Network(nn.Module):
    """A genome as a Linen module, for any image size, with a submodule named after each node.

    `init_variables` draws the same variable tree as `init`, on the host and without compiling.

    Attributes:
      genome: the graph, and the recipe that gives the default dropout rate.
      momentum: the weight of the stored `batch_stats` in their running average.

    >>> from medsearch_jax.model import init_variables
    >>> from medsearch_jax.networks import named_genome
    >>> genome = named_genome("ga_unet_lung")
    >>> variables = init_variables(jax.random.key(0), genome)
    >>> jax.jit(Network(genome).apply)(variables, jnp.zeros((1, 21, 13, 1))).shape
    (1, 21, 13, 1)
    """

    genome: Genome
    momentum: float = 0.9

    @nn.compact
    def __call__(
        self,
        images: Array,
        train: bool = False,
        *,
        use_running_average: bool = False,
        dropout_rate: ArrayLike | None = None,
        unpadded_shape: Array | None = None,
    ) -> Array:
        """Computes the logits.

        Args:
          images: `[batch, *spatial, channels]`, normalized. Their dtype is that of all activations.
          train: whether to apply dropout and normalize by the batch's statistics. `batch_stats` is then updated if
            it is mutable. A dropout rate above zero needs a `dropout` key.
          use_running_average: whether to normalize by the stored statistics in training too.
          dropout_rate: overrides the recipe's rate, and may be traced.
          unpadded_shape: `[batch, rank]`, each image's spatial shape before it was padded at the end of each axis.
            The result within that shape is then what the image alone would give.

        Returns:
          `[batch, *spatial, logit_count]` for segmentation, and `[batch, logit_count]` for classification.
        """
        genome, specs = self.genome, self.genome.specs
        rate = genome.recipe.dropout if dropout_rate is None else dropout_rate
        has_dropout = train and not (isinstance(rate, float) and rate == 0)
        seed = jax.random.bits(self.make_rng("dropout")) if has_dropout else np.uint32(0)
        seed_offsets = np.arange(len(genome.nodes), dtype=np.uint32) * _SEED_INCREMENT
        features = {genome.nodes[0].name: images}
        for node, seed_offset in zip(genome.nodes[1:], seed_offsets[1:], strict=True):
            inputs = [features[name] for name in node.inputs]
            if unpadded_shape is not None and node.op.outside is not None:
                valid_shape = -(-unpadded_shape // np.array(specs[node.inputs[0]].strides))
                inputs = [_fill_padding(x, valid_shape, node.op.outside) for x in inputs]
            output_shape = specs[node.name].size(images.shape[1:-1])
            context = Context(output_shape, train, rate, seed + seed_offset, use_running_average)
            weights = tuple(genome.weights.get(node.name, {}).items())
            features[node.name] = Layer(node.op, weights, self.momentum, name=node.name)(inputs, context)
        logits = features[genome.nodes[-1].name]
        return logits if genome.output.scale else logits.reshape(len(logits), -1)


def _fill_padding(x: Array, valid_shape: Array, fill_value: float) -> Array:
    """Replaces the values of `[batch, *spatial, channels]` that lie past each image's `[batch, rank]` shape."""
    limits = valid_shape.T.reshape(-1, len(x), *[1] * (x.ndim - 1))
    indices = jnp.indices(x.shape, sparse=True)[1:-1]
    is_valid = functools.reduce(jnp.logical_and, map(jnp.less, indices, limits, strict=True))
    return jnp.where(is_valid, x, fill_value)
