"""The final IR as one IREE module, which runs without Python."""
