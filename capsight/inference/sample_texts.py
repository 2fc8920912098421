"""Texts like those that people search with, for measuring where a user's texts are not at hand."""

from itertools import product

_SUBJECTS = (
    *("dog", "two people", "red car", "river from above", "plate of food", "old building"),
    *("child", "trees", "milk", "shoes", "sunset", "wooden chair", "bird", "street at night"),
    *("apple", "map", "blue dress", "bottle", "mountain", "portrait", "boat", "flowers"),
    *("laptop", "handwritten letter", "machine part", "horse", "kitchen", "logo", "bread", "field"),
)
_FORMS = ("{}", "a photo of {}.", "{} in the snow", "close-up of {} on a white background")
SHORT_TEXTS = tuple(form.format(subject) for form, subject in product(_FORMS, _SUBJECTS))
