"""Reading the FX graphs of Dynamo and AOTAutograd: their examples, storages, effects, modes and source lines."""
