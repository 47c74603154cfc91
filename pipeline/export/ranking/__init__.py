"""What near ties may change in a model's outputs, found by running the reference with them decided otherwise.

Start at `search.py` for lists of rows, and at `alternatives.py` for labels and masks. `measures/matching.py` compares a
result with what is found here.
"""
