"""Running a command on several models, as a thin layer over the command for one.

`recording.py` and `encoder_decoder.py` each give the parts their data and their scheme. For an
encoder-decoder, `judging.py` also judges the generated text.
"""
