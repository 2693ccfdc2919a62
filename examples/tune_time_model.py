"""Tune TimeBiasSVD with GridSearchCV on time-ordered folds, then score it on unseen ratings."""

import argparse

import pandas as pd
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import GridSearchCV

from skrating import TimeBiasSVD
from skrating.datasets import make_ratings, read_ratings
from skrating.model_selection import LatestRatingsSplit, split_ratings

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", help="a ratings file; the default is synthetic")
args = parser.parse_args()

X, y = read_ratings(args.file) if args.file else make_ratings(30_000, random_state=0)
X_train, X_test, y_train, y_test = split_ratings(X, y, by="latest")

grid = {
    "n_factors": [16, 64],
    "reg": [0.04, 0.1],
    "learning_rate": [0.03, 0.06],
    "shrinkage": ["auto", {"item_bin": 200, "user_day": 20}],
    "drift_exponent": [0.2, 0.4],
    "n_bins": [10, 30],
}
default = TimeBiasSVD(random_state=0)
search = GridSearchCV(
    default,
    grid,
    cv=LatestRatingsSplit(n_splits=2),
    scoring="neg_root_mean_squared_error",
    n_jobs=-1,
).fit(X_train, y_train)

results = pd.DataFrame(search.cv_results_)
print("Validation RMSE at each value, as a mean over the rest of the grid (* is chosen):")
for name in grid:
    print(f"  {name}")
    values = results["params"].str[name].astype(str)
    for value, score in results.mean_test_score.groupby(values).mean().items():
        print(f"    {-score:.4f}  {value} {'*' * (value == str(search.best_params_[name]))}")

for label, model in (("defaults", default.fit(X_train, y_train)), ("tuned", search)):
    print(f"Test RMSE, {label}: {root_mean_squared_error(y_test, model.predict(X_test)):.4f}")
