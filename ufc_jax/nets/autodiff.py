"""Custom backward passes that, unlike `jax.custom_vjp`, also support forward mode."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

# Maps (inputs, the output's cotangent) to the inputs' cotangents.
BackwardFn = Callable[[Sequence[Array], Array], Sequence[Array]]

# A function of (*residuals, *tangents) that is linear in the tangents. Its parameters are the
# function (`forward`), its transpose (`backward`) and its abstract output (`output_type`).
_linear = Primitive("linear")


def _apply_forward(*args: Array, forward: Callable[..., Array], **_: object) -> Array:
    return forward(*args)


def _apply_transpose(cotangent: Array, *args: Array, backward: BackwardFn, **_: Any) -> list[Any]:
    residuals, tangents = args[: len(args) // 2], args[len(args) // 2 :]
    pairs = zip(tangents, backward(residuals, ad.instantiate_zeros(cotangent)), strict=True)
    return [None] * len(residuals) + [g if ad.is_undefined_primal(t) else None for t, g in pairs]


def _apply_batched(args: Sequence[Array], axes: Sequence[Any], **params: Any) -> tuple[Array, int]:
    stacked = jax.vmap(lambda *x: x, tuple(axes))(*args)
    forward, backward = jax.vmap(params["forward"]), jax.vmap(params["backward"])
    (output_type,) = jax.make_jaxpr(forward)(*stacked).out_avals
    return _linear.bind(*stacked, forward=forward, backward=backward, output_type=output_type), 0


def _apply_jvp(args: Sequence[Array], tangents: Sequence[Array], **params: Any) -> tuple:
    return jax.jvp(params["forward"], tuple(args), tuple(map(ad.instantiate_zeros, tangents)))


_linear.def_impl(_apply_forward)
_linear.def_abstract_eval(lambda *_, output_type, **__: output_type)
mlir.register_lowering(_linear, mlir.lower_fun(_apply_forward, multiple_results=False))
ad.primitive_transposes[_linear], ad.primitive_jvps[_linear] = _apply_transpose, _apply_jvp
batching.primitive_batchers[_linear] = _apply_batched


def with_custom_backward(
    function: Callable[..., Array],
    backward: BackwardFn,
    cast_input: Callable[[Array], Array] = lambda x: x,
) -> Callable[..., Array]:
    """Returns `function` with `backward` as its reverse-mode derivative.

    Both receive the arguments after `cast_input`, so only the cast values are saved as residuals.
    """

    def forward(*args: Array) -> Array:
        inputs = tuple(map(cast_input, args))
        return jax.jvp(function, inputs[: len(args) // 2], inputs[len(args) // 2 :])[1]

    @jax.custom_jvp
    def wrapper(*args: Array) -> Array:
        return function(*map(cast_input, args))

    @wrapper.defjvp
    def compute_jvp(args: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        y, operands = wrapper(*args), (*map(cast_input, args), *tangents)
        return y, _linear.bind(
            *operands, forward=forward, backward=backward, output_type=jax.typeof(y)
        )

    return wrapper
