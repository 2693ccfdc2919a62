"""Bias effects of the form `coefficient[cell(row)] * feature(row)`, and their ridge regression.

The means, the baselines and the biases of every factor model are lists of these. A new time effect
is one line in `EFFECTS`: fitting, updating and `explain` follow from it.
"""
