"""The second replay process: trials under a guard, which name the op, the sample and the transform."""
