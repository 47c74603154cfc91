"""The `module` recipe: an `nn.Module` that a program hands to `build`."""

MODULE_FILE = "module.pickle"
