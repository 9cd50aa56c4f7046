"""Running a command on several models, as a thin layer over the command for one.

`recording.py` and `encoder_decoder.py` each give the parts their data and their scheme. The second
also judges the text that comes out at the end, in `judging.py`.
"""
