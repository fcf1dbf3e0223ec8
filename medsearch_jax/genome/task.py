"""What a network is asked to predict."""

import dataclasses

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Task:
    """The output type of a network: segmentation or classification, and its classes.

    Attributes:
      segmentation: whether there is a prediction for each pixel, or one for the image.
      classes: the number of classes, the background included.
      multilabel: whether classes may occur together.
    """

    segmentation: bool
    classes: int = 2
    multilabel: bool = False

    @property
    def outputs(self) -> int:
        """The number of logits. A binary task needs one."""
        return 1 if self.classes == 2 and not self.multilabel else self.classes

    @property
    def sigmoid(self) -> bool:
        """Whether each logit has its own sigmoid. Otherwise all share a softmax."""
        return self.multilabel or self.outputs == 1

    def activate(self, logits: jax.Array) -> jax.Array:
        """Maps [..., outputs] logits to [..., outputs] probabilities."""
        return jax.nn.sigmoid(logits) if self.sigmoid else jax.nn.softmax(logits)

    def probabilities(self, logits: jax.Array) -> jax.Array:
        """Maps [..., outputs] logits to [..., classes] probabilities."""
        p = self.activate(logits)
        return jnp.concatenate([1 - p, p], axis=-1) if self.outputs < self.classes else p
