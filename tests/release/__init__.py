"""Checks that the files, calls and plugins of earlier releases still work.

Each release has a folder, such as `v0_1_0`, that is never edited or written again. If one of these tests fails after a
change to the package, fix the package. Only `internals.py` should have to follow a move or a rename.
"""
