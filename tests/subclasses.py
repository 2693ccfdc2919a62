"""Estimators as users write them, under an importable name so that they can be saved."""

import numpy as np

from skrating import BiasSVD, RatingRegressor


class ShrunkItemMean(RatingRegressor):
    """A model of two methods, as in docs/extending.md."""

    def __init__(self, shrinkage=5.0):
        self.shrinkage = shrinkage

    def _fit(self, ratings):
        n_items = len(self.item_ids_)
        total = np.bincount(ratings.item, ratings.weights * ratings.value, n_items)
        self.item_ = total / (np.bincount(ratings.item, ratings.weights, n_items) + self.shrinkage)

    def _terms(self, rows):
        yield "item", np.where(rows.item >= 0, self.item_[rows.item.clip(0)], 0)


class RenamedSVD(BiasSVD):
    """A subclass that changes nothing."""


class RunningItemMean(RatingRegressor):
    """A model that also writes `_update`."""

    def _fit(self, ratings):
        self.sums_ = self._sums(ratings)

    def _update(self, update):
        sums = self._sums(update.added) - self._sums(update.replaced)
        sums[:, : self.sums_.shape[1]] += self.sums_
        self.sums_ = sums

    def _sums(self, rows):
        values = rows.weights * rows.value, rows.weights
        return np.array([np.bincount(rows.item, v, len(self.item_ids_)) for v in values], float)

    def _terms(self, rows):
        total, count = self.sums_[:, rows.item.clip(0)]
        yield "item", np.where(rows.item >= 0, total / (count + 5), 0)
