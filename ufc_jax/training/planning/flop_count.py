"""Counts a traced program's matmuls and convolutions, which are nearly all of its FLOPs."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from ufc_jax.nets.cost_scale import read_expected_trip_count, read_flop_scale

# The number of matmuls in each fused attention kernel: cuDNN's, and aot_topology.py's stubs.
ATTENTION_MATMUL_COUNTS = {
    "dot_product_attention_fwd_wrapper": 2,
    "dot_product_attention_bwd_wrapper": 4,
    "simulate_attention": 2,
    "simulate_attention_gradient": 4,
}


class MatmulCost(NamedTuple):
    """A cost per device. A loop counts its expected trips, and a `cond` its cheapest branch."""

    flops: float
    output_bytes: float  # over both passes; it approximates the memory of the saved activations


def _get_contraction_size(equation: JaxprEqn) -> float:
    """Returns the multiply-adds per output element, or 0 if `equation` is not a matmul."""
    name, params = equation.primitive.name, equation.params
    operands: list[Any] = [x.aval for x in equation.invars]
    if name == "dot_general":
        return math.prod(operands[0].shape[axis] for axis in params["dimension_numbers"][0][0])
    if name == "conv_general_dilated":
        output_channels = operands[1].shape[params["dimension_numbers"].rhs_spec[0]]
        return operands[1].size / output_channels / math.prod(params["lhs_dilation"])
    matmul_count = ATTENTION_MATMUL_COUNTS.get(params["name"] if name == "jit" else name)
    return matmul_count * operands[1].shape[1] if matmul_count else 0


def _iterate_costs(jaxpr: Jaxpr, device_fraction: float) -> Iterator[MatmulCost]:
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        scope_names = str(equation.source_info.name_stack)
        scale = read_flop_scale(scope_names)
        if contraction_size := _get_contraction_size(equation):
            output: Any = equation.outvars[0].aval
            size = device_fraction * output.size
            yield MatmulCost(scale * size * 2 * contraction_size, size * output.dtype.itemsize)
        elif bodies := list(jaxprs_in_params(params)):
            # The shapes inside a `shard_map` are already per device.
            costs = [_sum_costs(x, 1 if name == "shard_map" else device_fraction) for x in bodies]
            flops, output_bytes = min(costs) if name == "cond" else max(costs)
            if name == "pallas_call":
                flops, output_bytes = flops * math.prod(params["grid_mapping"].grid), 0
            trips = params["length"] if name == "scan" else read_expected_trip_count(scope_names)
            yield MatmulCost(scale * flops * trips, output_bytes)


def _sum_costs(jaxpr: Jaxpr, device_fraction: float) -> MatmulCost:
    costs = list(_iterate_costs(jaxpr, device_fraction))
    return MatmulCost(sum(x.flops for x in costs), sum(x.output_bytes for x in costs))


def count_matmul_cost(traced: jax.stages.Traced, device_count: int) -> MatmulCost:
    live_jaxpr, _ = dce_jaxpr(traced.jaxpr.jaxpr, used_outputs=True)
    return _sum_costs(live_jaxpr, 1 / device_count)
