"""Names the op, the sample and the transform, by trials under a guard. `diagnoser` is the player."""
