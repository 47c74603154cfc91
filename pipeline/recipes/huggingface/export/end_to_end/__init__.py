"""The steps from a photo to a model's inputs, and from its outputs to an answer."""
