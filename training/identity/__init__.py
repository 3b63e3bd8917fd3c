"""Whether an env or a network is the one that a run was trained with.

Two records decide that, and neither depends on a name, an address or a JAX version: the object's
`parameters`, and its outputs on fixed inputs, which are called probes.
"""
