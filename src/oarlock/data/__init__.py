"""This package has the datasets that read slot files."""
