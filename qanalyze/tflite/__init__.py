"""Writing an int8 QDQ model as a .tflite file, with the same scales and integers.

`convert.py` goes through the nodes, and `layers.py`, `arithmetic.py`, `moves.py` and `resizing.py`
express each in LiteRT's operators. Only `flatbuffer.py` needs LiteRT itself, so `check` can tell
without it what would be refused.
"""
