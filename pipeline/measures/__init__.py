"""How good a model's outputs are beside a reference's, where 1 is the same.

Each class or channel is judged on its own. Examples are added one at a time, and little is kept. This imports no torch.
"""
