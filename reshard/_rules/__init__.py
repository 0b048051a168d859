"""AOA, the arrow rules of Paddle's FlexCheckpoint, as edits of the slice graph."""
