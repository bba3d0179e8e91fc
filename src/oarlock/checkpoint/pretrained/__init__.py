"""This package reads and writes the folders of transformers and PEFT, one tensor at a time.

Those libraries convert, select and merge whole state dicts. They are given lazy tensors, which
only record what is done to them, so their own code serves for models that fit on no rank.
"""
