"""Print two tables of Xiang Liang's book: the group means, and the three item similarities.

Usage: python examples/book_tables.py [RATINGS_FILE]
"""

import sys
from itertools import product

import pandas as pd
from sklearn.metrics import root_mean_squared_error

from skrating import GroupMean, ItemKNN
from skrating.datasets import make_ratings, read_ratings
from skrating.model_selection import split_ratings

X, y = read_ratings(sys.argv[1]) if len(sys.argv) > 1 else make_ratings(random_state=0)
X_train, X_test, y_train, y_test = split_ratings(X, y, by="random", random_state=0)


def print_table(title, labels, models):
    """Print the training and the test RMSE of each model."""
    rows = []
    for key, model in models.items():
        model.fit(X_train, y_train)
        train = root_mean_squared_error(y_train, model.predict(X_train))
        rows.append([*key, train, root_mean_squared_error(y_test, model.predict(X_test))])
    table = pd.DataFrame(rows, columns=[*labels, "train RMSE", "test RMSE"])
    print(title, table.to_string(index=False, float_format="{:.4f}".format), "", sep="\n")


groupings = product(["all", "id", "count", "mean"], repeat=2)
means = {pair: GroupMean(*pair, shrinkage=0) for pair in groupings}
print_table("Group means", ["user group", "item group"], means)

formulas = {
    "book": {"neighbors": "all", "shrinkage": 0, "damping": 0, "use_negative": True},
    "default": {},
}
neighbors = {
    (formula, similarity): ItemKNN(similarity, **formulas[formula])
    for formula, similarity in product(formulas, ["cosine", "pearson", "adjusted_cosine"])
}
print_table("Item similarities", ["settings", "similarity"], neighbors)
