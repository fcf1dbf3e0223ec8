"""Builds a genome layer by layer."""

from medsearch_jax.genome.graph import Genome, Node
from medsearch_jax.genome.op import Op, PerAxis
from medsearch_jax.genome.ops.convolutions import Conv, Depthwise
from medsearch_jax.genome.ops.pointwise import Activation, BatchNorm, Input
from medsearch_jax.genome.recipe import Recipe


class Builder:
    """Collects nodes, and names each by its op type and a number.

    Args:
      channels: the number of image channels.
      spatial_rank: the number of spatial axes: 1, 2 or 3.

    >>> build = Builder(channels=1)
    >>> x = build.unit(build.image, features=8)
    >>> _ = build.add(Conv(1, kernel=1), x)
    >>> [node.name for node in build.genome().nodes]
    ['image', 'conv1', 'batchnorm1', 'activation1', 'conv2']
    """

    image = "image"

    def __init__(self, channels: int, spatial_rank: int = 2) -> None:
        self._nodes = [Node(self.image, Input(channels, spatial_rank))]

    def add(self, op: Op, *inputs: str) -> str:
        """Appends a node that applies `op` to the nodes named `inputs`, and returns its name."""
        number = 1 + sum(type(node.op) is type(op) for node in self._nodes)
        self._nodes.append(Node(f"{type(op).__name__.lower()}{number}", op, inputs))
        return self._nodes[-1].name

    def unit(
        self,
        x: str,
        features: int,
        kernel: PerAxis = 3,
        *,
        stride: PerAxis = 1,
        padding: PerAxis | None = None,
        dilation: PerAxis = 1,
        norm: bool = True,
        bias: bool | None = None,
        activation: str | None = "relu",
        separable: bool = False,
    ) -> str:
        """Appends a convolution block: a convolution, batch norm and an activation.

        Args:
          x: the name of the block's input node.
          features: the number of output channels.
          kernel: as in `Conv`, like `stride`, `padding` and `dilation`.
          norm: whether the block has batch norm.
          bias: whether the convolution has a bias. None: only without batch norm.
          activation: an `Activation`'s function, or None for no activation.
          separable: whether the convolution is a `Depthwise` one followed by a pointwise `Conv`, which has the stride.

        Returns:
          The name of the block's last node.
        """
        if separable:
            x = self.add(Depthwise(kernel, padding=padding, dilation=dilation), x)
            kernel, padding, dilation = 1, None, 1
        x = self.add(Conv(features, kernel, stride, not norm if bias is None else bias, padding, dilation), x)
        if norm:
            x = self.add(BatchNorm(), x)
        return self.add(Activation(activation), x) if activation else x

    def genome(self, recipe: Recipe | None = None) -> Genome:
        """Returns the genome whose output is the last node added, with `recipe` or the default one."""
        return Genome(tuple(self._nodes), recipe or Recipe())
