"""The losses in Triton. Nothing is summed by atomics, so results repeat bit for bit."""

from ...op import Plan
from ..problem import Inputs, Problem
from .fused import FusedPlan
from .wide import WidePlan

MAX_FUSED_ROW_BYTES = 512
"""Wider rows spill from registers, and cuBLAS multiplies them faster."""


def make_plan(problem: Problem, inputs: Inputs, needs_gradient: frozenset[str]) -> Plan:
    is_narrow = inputs.queries.shape[-1] * inputs.queries.element_size() <= MAX_FUSED_ROW_BYTES
    return (FusedPlan if is_narrow else WidePlan)(problem, inputs, needs_gradient)
