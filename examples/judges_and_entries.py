"""Rank the entries of a contest fairly, although each was marked by only a few of the judges."""

import argparse

import numpy as np
import pandas as pd

from skrating import BayesianMF
from skrating.datasets import read_ratings

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", help="judge, entry, mark; the default is synthetic")
args = parser.parse_args()

if args.file:
    X, marks = read_ratings(args.file)
else:  # Four of 20 judges mark each of 100 entries, from 1 to 10.
    rng = np.random.default_rng(0)
    merit, leniency = rng.normal(6, 1, 100), rng.normal(0, 1.2, 20)
    judge, entry = rng.random((100, 20)).argsort()[:, :4].ravel(), np.repeat(range(100), 4)
    X = pd.DataFrame({"user": judge, "item": entry})
    marks = rng.normal(merit[entry] + leniency[judge], 0.8).round().clip(1, 10)

model = BayesianMF(random_state=0).fit(X, marks)
entries = model.item_scores().assign(mean=pd.Series(marks).groupby(X["item"]).mean())
entries["rank_by_mean"] = entries["mean"].rank(method="min", ascending=False).astype(int)
print("The best entries:", entries.nlargest(10, "score").round(2), sep="\n")
print("The harshest judges:", model.user_scores().nsmallest(3, "score").round(2), sep="\n")
if not args.file:
    error = (entries[["score", "mean"]].sub(merit + leniency.mean(), axis=0) ** 2).mean() ** 0.5
    print(f"RMSE from the true merit: {error.score:.2f}, and {error['mean']:.2f} for the means.")
