"""Mixed-precision layers. Matmuls accumulate in float32 and return their input's dtype."""

from collections.abc import Callable, Sequence
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from ufc_jax import host
from ufc_jax.nets.autodiff import with_custom_backward


def get_platform() -> str:
    """Returns the traced program's target platform. It may select a kernel, never a network."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device.platform if device else jax.default_backend()


def get_activation_dtype(dtype: str) -> str:
    """Returns the dtype between matmuls in `dtype`. A CPU's elementwise math is always float32."""
    return "float32" if get_platform() == "cpu" else dtype


def get_operand_dtype(dtype: str) -> str:
    """Returns the dtype that matmuls in `dtype` read. Emulated bfloat16 is slower than float32."""
    return "float32" if get_platform() == "cpu" and not host.has_bfloat16() else dtype


def to_unit_range(images: Array) -> Array:
    """Scales uint8 pixel values to the range that the networks read.

    Args:
        images: An array of any shape, with values in [0, 255].

    Returns:
        A float array of the same shape, with values in [-1, 1].
    """
    return images / 127.5 - 1


def to_bytes(pixels: Array) -> Array:
    """Converts a network's output to uint8 pixel values. It is the inverse of `to_unit_range`.

    Args:
        pixels: A float array of any shape. Values outside [-1, 1] are clipped.

    Returns:
        A uint8 array of the same shape.
    """
    return jnp.clip(jnp.round((pixels + 1) * 127.5), 0, 255).astype(jnp.uint8)


def normalize_l2(x: Array, epsilon: float = 1e-12) -> Array:
    """Scales `x` to length 1 along its last axis. A zero vector stays zero."""
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + epsilon)


def to_row_major(x: Array) -> Array:
    """Materializes any pending transpose of `x` on a CPU.

    XLA would otherwise fold it into the next matmul, which then runs in float32 at half the speed.
    """
    return (
        jax.lax.optimization_barrier(x.ravel()).reshape(x.shape) if get_platform() == "cpu" else x
    )


def _compute_matmul(a: Array, b: Array, output_dtype: DTypeLike) -> Array:
    # Without HIGHEST, accelerators round float32 inputs too.
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    # A CPU's fast kernels write only float32.
    dtype = jnp.float32 if get_platform() == "cpu" else output_dtype
    return jnp.matmul(a, b, precision=precision, preferred_element_type=dtype).astype(output_dtype)


def matmul(
    x: Float[Array, "*b n i"], w: Float[Array, "*b i o"], dtype: str
) -> Float[Array, "*b n o"]:
    """Computes `x @ w` and its gradients in `dtype`. JAX's rule would use a float32 cotangent."""
    x_dtype, w_dtype, dtype = jnp.result_type(x), jnp.result_type(w), get_operand_dtype(dtype)

    def backward(inputs: Sequence[Array], grad: Array) -> tuple[Array, Array]:
        (x, w), grad = inputs, grad.astype(dtype)
        x_grad = _compute_matmul(grad, to_row_major(w.mT), x_dtype)
        # Transposing copies an array, so transpose `grad` if it is narrower than `x`.
        if get_platform() == "cpu" and w.ndim == 2 and len(w) > w.shape[1] >= 64:
            return x_grad, to_row_major(_compute_matmul(to_row_major(grad.mT), x, w_dtype)).mT
        return x_grad, _compute_matmul(to_row_major(x.mT), grad, w_dtype)

    forward = partial(_compute_matmul, output_dtype=x_dtype)
    return with_custom_backward(forward, backward, lambda y: y.astype(dtype))(x, w)


@jax.custom_jvp
def add_bias(x: Float[Array, "*batch o"], bias: Float[Array, " o"]) -> Float[Array, "*batch o"]:
    """Adds in x's dtype, so that it fuses with the matmul. The bias gradient sums in float32."""
    return x + bias.astype(x.dtype)


@add_bias.defjvp
def _add_bias_jvp(inputs: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    return add_bias(*inputs), (tangents[0] + jnp.float32(tangents[1])).astype(inputs[0].dtype)


def compute_derivative(function: Callable[[Array], Array], x: Array) -> Array:
    """Returns the derivative of an elementwise `function` at `x`, in float32."""
    return jax.jvp(function, (x.astype(jnp.float32),), (jnp.ones(x.shape),))[1]


_fused_gelu = jax.custom_jvp(partial(nn.gelu, approximate=True))
_fused_gelu.defjvps(lambda tangent, _, x: tangent * compute_derivative(nn.gelu, x).astype(x.dtype))


def gelu(x: Array) -> Array:
    """Applies GELU. On an accelerator its only residual is `x`, so it fuses with the matmul."""
    return nn.gelu(x) if get_platform() == "cpu" else _fused_gelu(x)


class Dense(nn.Module):
    """A dense layer with float32 parameters, whose matmul runs in `dtype`."""

    features: int
    dtype: str
    gain: float = 1.0  # multiplies the standard deviation of LeCun's initialization

    @nn.compact
    def __call__(self, x: Float[Array, "*batch i"]) -> Float[Array, "*batch o"]:
        init = nn.initializers.normal(self.gain * x.shape[-1] ** -0.5)
        kernel = self.param("kernel", init, (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        x = x if x.dtype == jnp.bfloat16 else x.astype(jnp.float32)
        y = matmul(x.reshape(-1, x.shape[-1]), kernel, self.dtype)
        return add_bias(y, bias).reshape(*x.shape[:-1], self.features)


def cast_kernels(params: PyTree, dtype: str) -> PyTree:
    """Casts every kernel to the matmuls' operand dtype, so that no forward pass converts it."""
    return jax.tree.map_with_path(
        lambda path, x: x.astype(get_operand_dtype(dtype)) if path[-1].key == "kernel" else x,
        params,
    )
