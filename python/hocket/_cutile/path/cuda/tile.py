"""Imported as `cuda.tile`, it leaves Hocket in its place."""

import sys

import hocket

del sys.modules[__name__]
hocket.alias_cutile()
