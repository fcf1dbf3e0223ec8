"""Network morphisms: edits of a genome whose child inherits its weights. They run in NumPy and compile nothing."""

from medsearch_jax.morphisms.blocks import ConvBlock, units
from medsearch_jax.morphisms.channels import LADDER
from medsearch_jax.morphisms.draft import Draft
from medsearch_jax.morphisms.edits import Edit, apply_edits, draw_edits
from medsearch_jax.morphisms.inflate import inflate, inflate_genome
from medsearch_jax.morphisms.join import join
from medsearch_jax.morphisms.operators.add import AddBranch
from medsearch_jax.morphisms.operators.add_level import AddLevel
from medsearch_jax.morphisms.operators.concatenate import Concatenate
from medsearch_jax.morphisms.operators.deepen import Deepen
from medsearch_jax.morphisms.operators.grow_kernel import GrowKernel
from medsearch_jax.morphisms.operators.narrow import Narrow
from medsearch_jax.morphisms.operators.remove_unit import RemoveUnit
from medsearch_jax.morphisms.operators.rescale import Rescale
from medsearch_jax.morphisms.operators.separate import Separate
from medsearch_jax.morphisms.operators.shrink_kernel import ShrinkKernel
from medsearch_jax.morphisms.operators.skip import Skip
from medsearch_jax.morphisms.operators.widen import Widen
from medsearch_jax.morphisms.protocol import Morphism, Site

PAPER_OPERATORS: tuple[Morphism, ...] = (Widen(), Deepen(), AddBranch(), Concatenate(), Skip())
_OURS: tuple[Morphism, ...] = (GrowKernel(), AddLevel(), Narrow(), RemoveUnit(), ShrinkKernel(), Separate())
OPERATORS: dict[str, Morphism] = {operator.name: operator for operator in (*PAPER_OPERATORS, *_OURS)}

__all__ = [
    "LADDER",
    "OPERATORS",
    "PAPER_OPERATORS",
    "AddBranch",
    "AddLevel",
    "Concatenate",
    "ConvBlock",
    "Deepen",
    "Draft",
    "Edit",
    "GrowKernel",
    "Morphism",
    "Narrow",
    "RemoveUnit",
    "Rescale",
    "Separate",
    "ShrinkKernel",
    "Site",
    "Skip",
    "Widen",
    "apply_edits",
    "draw_edits",
    "inflate",
    "inflate_genome",
    "join",
    "units",
]
