"""Duan's Table 1: what each time effect adds to the baseline."""

import argparse

import pandas as pd

from skrating import TimeBaseline, compare
from skrating.datasets import make_ratings, read_ratings

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", help="a ratings file; the default is synthetic")
parser.add_argument("--split", default="latest", choices=["latest", "return", "future", "random"])
parser.add_argument("--reference", type=float, help="an RMSE to list below the models")
args = parser.parse_args()

X, y = read_ratings(args.file) if args.file else make_ratings(random_state=0)

steps = {
    "user and item biases": (),
    "+ item bins": ("item_bin",),
    "+ user drift and day": ("item_bin", "user_drift", "user_day"),
}
# Duan estimates each effect in one pass. Repeating the pass until it settles is ridge regression.
fits = {"one pass": {"n_epochs": 1}, "ridge": {}}
table = pd.DataFrame()
for fit, options in fits.items():
    models = {name: TimeBaseline(effects, **options) for name, effects in steps.items()}
    table[fit] = compare(X, y, models, cv=args.split).rmse
if args.reference is not None:
    table.loc["reference"] = args.reference

print(f"Test RMSE on the {args.split} split")
print(table.rename_axis(None).to_string(float_format="{:.4f}".format))
