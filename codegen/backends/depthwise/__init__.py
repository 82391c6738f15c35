"""Depthwise convolutions and their gradients."""
