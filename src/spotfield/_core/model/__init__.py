"""The tissue model: which states of cells a tissue has, and the probability of each for some counts.

`units` samples a slide's cells, or heaps of molecules in their place. `discovery` finds their states: `proposals` are
tried and `pruning` keeps those that the genes confirm. `admixture` cleans their profiles, and `tree` joins them into
types and lineages, which `known_types` names. `guided` starts from a `reference` instead. The result is a
`tissue.TissueModel`, and `evidence` applies it.
"""
