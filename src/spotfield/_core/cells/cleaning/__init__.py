"""Taking out of each cell the molecules that leaked in from its neighbours.

A `census` counts and locates the cells, and `lineages` groups them as far as they can be told apart. `exposure` says
how much of each lineage lies around a molecule. `leaks` fits how much of that comes in, and `weighing` judges each
molecule. `slide` runs those over the blocks, and `audit` checks the result on the counts alone.
"""
