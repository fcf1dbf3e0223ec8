"""Selects a kernel's implementation when the computation is lowered for a platform."""

import functools
from collections.abc import Callable, Hashable

import jax
from jax import Array, lax

Kernel = Callable[..., Array]


def dispatch_by_platform(*, cpu: Kernel, default: Kernel) -> Kernel:
    """Combines two implementations of `kernel(config, *arrays)`, whose `config` is static and hashable.

    Differentiating `lax.platform_dependent` directly saves the residuals of both branches, with zeros for the branch
    not taken. Here the only residuals are `arrays`, and the backward pass selects its own branch. The forward
    computation that it traces again is dead code or a common subexpression, which XLA removes.

    Args:
      cpu: the implementation for the CPU.
      default: the implementation for every other platform.

    Returns:
      A function with their signature and a reverse-mode derivative. It is traced once per config and shapes.
    """

    @functools.partial(jax.jit, static_argnums=0)
    def run_forward(config: Hashable, *arrays: Array) -> Array:
        return lax.platform_dependent(
            *arrays, cpu=functools.partial(cpu, config), default=functools.partial(default, config)
        )

    @functools.partial(jax.jit, static_argnums=0)
    def run_backward(config: Hashable, arrays: tuple[Array, ...], cotangent: Array) -> tuple[Array, ...]:
        def make_vjp(implementation: Kernel) -> Callable[..., tuple[Array, ...]]:
            return lambda cotangent, *arrays: jax.vjp(functools.partial(implementation, config), *arrays)[1](cotangent)

        return lax.platform_dependent(cotangent, *arrays, cpu=make_vjp(cpu), default=make_vjp(default))

    kernel = jax.custom_vjp(lambda config, *arrays: run_forward(config, *arrays), nondiff_argnums=(0,))
    kernel.defvjp(lambda config, *arrays: (run_forward(config, *arrays), arrays), run_backward)
    return kernel
