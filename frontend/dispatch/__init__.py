"""What runs around each call of a compiled graph, and chooses between its compiled forms and eager."""
