"""What the frontend needs of PyTorch's private API, and all that it changes in PyTorch."""
