"""Measures of images, such as entropy and mutual information, and the orders that they give."""

lazy from robustbench_clo.measures.images import measure, order

__all__ = ["measure", "order"]
