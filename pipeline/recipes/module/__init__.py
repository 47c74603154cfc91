"""The `module` recipe: an `nn.Module` that a program hands to `build`."""
