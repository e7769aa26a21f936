"""Taking out of each cell the molecules that leaked in from its neighbours.

A `summary` counts and locates the cells, and the tissue model gives each its lineage. `exposure` says how much of each
lineage lies around a molecule, and `leaks` fits how much of that comes in; `model` runs those. `slide` then has
`weighing` judge each molecule, and `audit` checks the result on the counts alone.
"""
