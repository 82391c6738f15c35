"""Capture with Dynamo and AOTAutograd, decomposition and import."""
