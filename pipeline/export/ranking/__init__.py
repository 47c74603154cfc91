"""What near ties may change in a model's ranked outputs, found by running the reference with them decided otherwise.

Start at `search.py`. `measures/matching.py` compares a result with what is found here.
"""
