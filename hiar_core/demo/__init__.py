"""A small model that ships in the package, with its world, codec and vocabulary."""
